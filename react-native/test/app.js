// Runs in Hermes. It prints a line for each test, and sets `exitCode`.
import { addNativeLogListener, compileGrammar, estimateMemory, initLlama, loadLlamaModelInfo, releaseAllLlama, toggleNativeLog } from '..'

const { argument, print } = globalThis
const { model, visionModel, projector, image } = JSON.parse(argument)
const createChatRequest = (content) => ({ messages: [{ role: 'user', content }], temperature: 0 })
const LONG_RUNNING_REQUEST = { prompt: 'Once upon a time', grammar: 'root ::= [a-z ]{5000}', temperature: 0, speculative: false }
const json_schema = { type: 'object', properties: { quantity: { type: 'integer' }, city: { enum: ['Bristol', 'Oslo'] } }, required: ['quantity', 'city'] }
const ORDER_REQUEST = { ...createChatRequest('Extract the quantity and the city as JSON: "Send 12 steel frames to Bristol."'), json_schema }

function assertEqual(actual, expected) {
  if (JSON.stringify(actual) !== JSON.stringify(expected)) throw new Error(`got ${JSON.stringify(actual)}, expected ${JSON.stringify(expected)}`)
}
const getErrorCode = (promise) => promise.then(() => 'no error', (error) => error.code)

let context
const tests = {
  async 'initLlama loads a file: URL and reports progress'() {
    const progress = []
    context = await initLlama({ model: `file://${encodeURI(model)}`, n_ctx: 2048, n_gpu_layers: 99, use_progress_callback: true }, (percent) => progress.push(percent))
    assertEqual([progress[0], progress.at(-1)], [0, 100])
    assertEqual([context.gpu, context.reasonNoGPU, context.model.nEmbd], [false, 'this build has no GPU backend', 576])
  },

  async 'a constrained completion streams and returns its object'() {
    const chunks = []
    const result = await context.completion({ ...ORDER_REQUEST, typical_p: 1 }, (chunk) => chunks.push(chunk))
    assertEqual(result.object, { quantity: 12, city: 'Bristol' })
    assertEqual([chunks.map(({ token }) => token).join(''), chunks.at(-1).partial], [result.text, result.object])
    assertEqual([result.stopped_eos, result.stopped_limit, result.tool_calls], [true, false, []])
  },

  async 'classifyText chooses a label'() {
    const text = 'Simmer the onions in butter, then add the rice.'
    assertEqual((await context.classifyText({ text, instructions: 'Give the topic.', choices: ['sports', 'cooking', 'politics'] })).choice, 'cooking')
  },

  async 'extractObject copies a string and normalizes a date'() {
    const json_schema = { type: 'object', properties: { name: { type: 'string' }, date: { type: 'string', format: 'date' } }, required: ['name', 'date'] }
    const { object, fields } = await context.extractObject({ text: 'Name: Zoë Finch\nDate: 14/03/2024', json_schema })
    assertEqual([object, fields['/name'].span], [{ name: 'Zoë Finch', date: '2024-03-14' }, [6, 15]])
  },

  async 'a long integer is a bigint, and __proto__ is an own key'() {
    const json_schema = '{"const": {"__proto__": [123456789012345678901234567890]}}'
    const { object } = await context.completion({ prompt: 'JSON:', json_schema, temperature: 0 })
    const [[key, [value]]] = Object.entries(object)
    assertEqual([key, typeof value, String(value)], ['__proto__', 'bigint', '123456789012345678901234567890'])
  },

  async 'a compiled grammar survives garbage collection, and Unicode text round-trips'() {
    const grammar = await compileGrammar({ choices: ['é 漢 🚋 \0 end'] })
    globalThis.gc()
    assertEqual([grammar.accepts('é 漢 🚋 \0 end'), grammar.accepts('é'), grammar.accepts('\ud83d')], [true, false, false])
    let text = ''
    for await (const { token } of context.stream({ prompt: 'Say:', grammar })) text += token
    assertEqual(text, 'é 漢 🚋 \0 end')
    assertEqual(await context.detokenize((await context.tokenize('é 漢 🚋')).tokens), 'é 漢 🚋')
  },

  async 'timers run during a completion, and stopCompletion aborts it'() {
    let chunkCount = 0
    const running = context.completion(LONG_RUNNING_REQUEST, () => chunkCount++)
    const timer = setInterval(() => chunkCount > 2 && context.stopCompletion(), 1)
    const { interrupted, complete } = await running
    clearInterval(timer)
    assertEqual([interrupted, complete], [true, false])
  },

  async 'a signal aborts a completion and a load'() {
    const controller = new AbortController()
    assertEqual((await context.completion({ ...LONG_RUNNING_REQUEST, signal: controller.signal }, () => controller.abort())).finish_reason, 'abort')
    assertEqual(await getErrorCode(initLlama({ model, signal: controller.signal })), 'ERR_ABORTED')
  },

  async 'errors have the expected codes'() {
    assertEqual(await getErrorCode(initLlama({ model: '/missing.gguf' })), 'ERR_MODEL_NOT_FOUND')
    assertEqual(await getErrorCode(initLlama({ model, n_cxt: 1 })), 'ERR_INVALID_OPTION')
    assertEqual(await getErrorCode(initLlama({ model: 'hf:owner/repo' })), 'ERR_UNSUPPORTED')
    assertEqual(await getErrorCode(initLlama({ model, is_model_asset: true })), 'ERR_UNSUPPORTED')
    assertEqual(await getErrorCode(context.completion({ prompt: 'a', grammar: 'root ::= (' })), 'ERR_CONSTRAINT_INVALID')
    assertEqual(await getErrorCode(context.completion({ prompt: '\ud83d' })), 'ERR_INVALID_OPTION')
  },

  async "llama.rn's multimodal calls read an image from a file: URL, and refuse damaged bytes"() {
    const vision = await initLlama({ model: visionModel, n_ctx: 1024 })
    assertEqual([await vision.initMultimodal({ path: `file://${encodeURI(projector)}`, use_gpu: true, image_max_tokens: 64 }), await vision.isMultimodalEnabled()], [true, true])
    const request = { ...createChatRequest('What is the total?'), regex: ' [0-9]+\\.[0-9]{2}' }
    assertEqual((await vision.completion({ ...request, media_paths: [`file://${encodeURI(image)}`] })).text, ' 42.75')
    assertEqual(await getErrorCode(vision.completion({ ...request, media_paths: [Uint8Array.of(0xff, 0xd8, 0xff)] })), 'ERR_IMAGE_INVALID')
    await vision.release()
  },

  async 'estimateMemory gives the size of the KV cache'() {
    assertEqual((await estimateMemory({ model, n_ctx: 2048 })).context_bytes, 2048 * 30 * 2 * 192 * 2)
  },

  async 'metadata and native log lines are delivered'() {
    const lines = []
    addNativeLogListener((_, text) => lines.push(text))
    await toggleNativeLog(true)
    assertEqual((await loadLlamaModelInfo(model))['general.architecture'], 'llama')
    await (await initLlama({ model, vocab_only: true })).release()
    await toggleNativeLog(false)
    assertEqual(lines.some((line) => line.includes('general.architecture')), true)
  },

  async 'release aborts a running completion'() {
    const running = context.completion(LONG_RUNNING_REQUEST, () => void releaseAllLlama())
    assertEqual((await running).interrupted, true)
    await context.release()
    assertEqual(await getErrorCode(context.completion(ORDER_REQUEST)), 'ERR_RELEASED')
  },
}

async function main() {
  let failureCount = 0
  for (const [name, test] of Object.entries(tests)) {
    const error = await test().catch((thrown) => thrown)
    print(error ? `not ok - ${name}\n${error.stack}` : `ok - ${name}`)
    if (error) failureCount++
  }
  globalThis.exitCode = failureCount
}

main()
