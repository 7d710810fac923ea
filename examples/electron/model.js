// The utility process. On each port it receives { text }, { image } or { stop }, and sends { type, ... }.
const { loadModel } = require('tramline')

const createObjectSchema = (/** @type {object} */ properties) => ({ type: 'object', properties, required: Object.keys(properties) })
const describeString = (/** @type {string} */ description) => ({ type: ['string', 'null'], description })
const json_schema = createObjectSchema({
  order_number: { type: ['integer', 'null'] },
  customer: describeString('The company that ordered'),
  from_city: describeString('The city that it leaves'),
  to_city: describeString('The city that it goes to'),
  items: { type: 'array', items: createObjectSchema({ quantity: { type: 'integer' }, name: { type: 'string' } }) },
})

/** @type {Set<Electron.MessagePortMain>} */
const openPorts = new Set()
const loadWithProgress = (/** @type {import('tramline').LoadOptions} */ options) =>
  loadModel(options, (percent, { phase }) => openPorts.forEach((port) => port.postMessage({ type: 'loading', percent, phase })))

const modelPromise = loadWithProgress({ model: process.env.MODEL ?? 'hf:HuggingFaceTB/SmolLM2-360M-Instruct', n_ctx: 4096 })
// A load error is sent to each page when it connects.
modelPromise.catch(() => {})

/** @type {typeof modelPromise | undefined} */
let visionModelPromise
/** Loads it for the first image, and again after a failure. */
function getVisionModel() {
  const options = { model: process.env.VISION_MODEL ?? 'hf:HuggingFaceTB/SmolVLM-256M-Instruct', n_ctx: 4096, image_max_tokens: 256 }
  return (visionModelPromise ??= loadWithProgress(options).catch((error) => {
    visionModelPromise = undefined
    throw error
  }))
}

/** @param {Electron.MessagePortMain} port */
function servePort(port) {
  let abortController = new AbortController()
  const reportError = (/** @type {import('tramline').TramlineError} */ { code, message }) =>
    port.postMessage({ type: code === 'ERR_ABORTED' ? 'stopped' : 'failed', message })

  async function extractOrder(/** @type {{ text?: string, image?: Uint8Array }} */ { text, image }, /** @type {AbortSignal} */ signal) {
    const llm = await (image ? getVisionModel() : modelPromise)
    port.postMessage({ type: 'started' })
    // The copy ensures that the page sends bytes. A string would be opened as a path.
    const source = image ? { images: [new Uint8Array(image)] } : { text, instructions: 'Extract the order.' }
    const result = await llm.extractObject({ ...source, json_schema, signal }, (partial) => port.postMessage({ type: 'partial', ...partial }))
    port.postMessage({ type: 'done', ...result })
  }

  port.on('message', ({ data }) => {
    abortController.abort()
    if (!data.stop) extractOrder(data, (abortController = new AbortController()).signal).catch(reportError)
  })
  port.on('close', () => {
    openPorts.delete(port)
    abortController.abort()
  })
  openPorts.add(port)
  port.start()
  modelPromise.then(({ device }) => port.postMessage({ type: 'ready', device: device.type }), reportError)
}

process.parentPort.on('message', ({ ports }) => ports.forEach(servePort))
