const [textInput, sourceView, preview, startButton, stopButton, statusLine, form, itemList, itemTemplate] =
  ['text', 'source', 'preview', 'start', 'stop', 'status', 'order', 'items', 'item'].map((id) => document.getElementById(id))

const MIN_TRUSTED_CONFIDENCE = 0.7
const isDoubtful = ({ confidence, overruled }) => overruled || confidence < MIN_TRUSTED_CONFIDENCE

/** The text that the spans refer to. */
let submittedText = ''

/** Shows the text with the fields' sources marked. Only text nodes hold it, so it is never parsed as HTML. */
function highlightSources(fields) {
  const sources = fields.filter((field) => field?.span).sort((left, right) => left.span[0] - right.span[0])
  let offset = 0
  sourceView.replaceChildren()
  for (const field of sources) {
    const [start, end] = field.span
    if (start < offset) continue
    const mark = Object.assign(document.createElement('mark'), { textContent: submittedText.slice(start, end), className: isDoubtful(field) ? 'doubtful' : '' })
    sourceView.append(submittedText.slice(offset, start), mark)
    offset = end
  }
  sourceView.append(submittedText.slice(offset))
}

/** `pointer` is that of `values`. */
function fillInputs(inputs, values, fields, pointer) {
  for (const input of inputs) {
    const field = fields[`${pointer}/${input.name}`]
    input.value = values[input.name] ?? ''
    input.classList.toggle('doubtful', field !== undefined && isDoubtful(field))
    input.title = field ? `Confidence: ${Math.round(100 * field.confidence)}%` : ''
    input.onfocus = () => highlightSources([field])
    input.onblur = () => highlightSources(Object.values(fields))
  }
}

/** Any key may be missing while the order is being extracted. */
function renderOrder({ object: order, fields }) {
  fillInputs(form.querySelectorAll(':scope > label > input'), order, fields, '')
  const items = order.items ?? []
  while (itemList.children.length > items.length) itemList.lastElementChild.remove()
  while (itemList.children.length < items.length) itemList.append(itemTemplate.content.cloneNode(true))
  items.forEach((item, index) => fillInputs(itemList.children[index].children, item, fields, `/items/${index}`))
  highlightSources(Object.values(fields))
}

function setState(message, isBusy = false) {
  statusLine.textContent = message
  startButton.disabled = form.inert = isBusy
  stopButton.disabled = !isBusy
}

const PHASE_LABELS = { download: 'Downloading', convert: 'Converting', load: 'Loading' }

const handlers = {
  ready: ({ device }) => setState(`Ready, on the ${device.toUpperCase()}.`),
  loading: ({ percent, phase }) => (statusLine.textContent = `${PHASE_LABELS[phase]} the model: ${percent}%`),
  started: () => setState('Extracting…', true),
  partial: renderOrder,
  stopped: () => setState('Stopped.'),
  failed: ({ message }) => setState(`Failed: ${message}`),
  done(result) {
    renderOrder(result)
    setState('Done. Check any field with a dashed outline.')
  },
}

window.addEventListener('message', ({ source, data, ports: [port] }) => {
  if (source !== window || data !== 'model-port') return
  port.onmessage = ({ data: message }) => handlers[message.type](message)
  stopButton.onclick = () => port.postMessage({ stop: true })
  function submitOrder(order) {
    submittedText = order.text ?? ''
    preview.hidden = !order.image
    renderOrder({ object: {}, fields: {} })
    setState('Extracting…', true)
    port.postMessage(order)
  }
  startButton.onclick = () => submitOrder({ text: textInput.value })
  document.ondragover = (event) => event.preventDefault()
  document.ondrop = async (event) => {
    const [file] = event.dataTransfer.files
    if (!file) return
    event.preventDefault()
    if (startButton.disabled) return
    URL.revokeObjectURL(preview.src)
    preview.src = URL.createObjectURL(file)
    submitOrder({ image: new Uint8Array(await file.arrayBuffer()) })
  }
})
