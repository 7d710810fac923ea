// Compares `estimateMemory` with the peak resident memory that a model adds to this process once its context is full. Linux only.
//
//   node bench/memory.mjs --model M.gguf [--context N] [--mmproj P.gguf --image FILE]
import { readFileSync } from 'node:fs'
import { parseArgs } from 'node:util'
import { createArray, createMessages, createStringOptions, requireTramline } from './support.mjs'

const { values: options } = parseArgs({ options: createStringOptions(['model', 'mmproj', 'image'], { context: '2048' }) })
const TURN_COUNT = 8
const ANSWER_TOKEN_COUNT = 16
const loadOptions = { model: options.model, mmproj: options.mmproj, n_ctx: Number(options.context) }
const readStatusBytes = (name) => 1024 * Number(new RegExp(`${name}:\\s*(\\d+)`).exec(readFileSync('/proc/self/status', 'utf8'))[1])

const { estimateMemory, getBackendDevicesInfo, loadModel } = requireTramline()
await getBackendDevicesInfo() // Loads the addon, which belongs to the baseline.
const baselineBytes = readStatusBytes('VmRSS')
const llm = await loadModel(loadOptions)
if (options.image) await llm.completion({ messages: [{ role: 'user', content: 'Describe it.' }], media_paths: options.image, n_predict: ANSWER_TOKEN_COUNT })

// A chat of several turns also fills the checkpoint budget.
const { tokens } = await llm.tokenize(createArray(loadOptions.n_ctx, (index) => `Crate ${index} holds bolts.`).join(' '))
const turnLength = Math.floor(loadOptions.n_ctx / TURN_COUNT) - 2 * ANSWER_TOKEN_COUNT
const messages = createMessages('Reply in JSON.', await llm.detokenize(tokens.subarray(0, turnLength)))
for (let turn = 1; turn <= TURN_COUNT; turn++) {
  const { content } = await llm.completion({ messages, json_schema: { type: 'object' }, n_predict: ANSWER_TOKEN_COUNT, enable_thinking: false })
  messages.push({ role: 'assistant', content }, { role: 'user', content: await llm.detokenize(tokens.subarray(turn * turnLength, (turn + 1) * turnLength)) })
}
const measured_bytes = readStatusBytes('VmHWM') - baselineBytes
await llm.release()

const estimate = await estimateMemory(loadOptions)
const sizes = Object.entries({ ...estimate, measured_bytes }).map(([name, bytes]) => `${name.replace('_bytes', '')} ${Math.round(bytes / 2 ** 20)}`)
console.log(`MiB: ${sizes.join(', ')}\nestimate over measured: ${(estimate.total_bytes / measured_bytes).toFixed(3)}`)
