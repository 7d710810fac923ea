// Extracts JSON from a text and streams it. The first run downloads the model and converts it.
import { loadModel } from 'tramline'

const model = process.argv[2] ?? 'hf:HuggingFaceTB/SmolLM2-360M-Instruct'
const text =
  'Order 58213 leaves our Rotterdam warehouse on Tuesday for Harbour Cycles in Bristol. ' +
  'It holds 12 steel frames, 40 brake cables and 25 leather saddles.'

const createObjectSchema = (properties) => ({ type: 'object', properties, required: Object.keys(properties) })
const json_schema = createObjectSchema({
  order_number: { type: 'integer' },
  customer: { type: 'string' },
  from_city: { type: 'string' },
  to_city: { type: 'string' },
  items: { type: 'array', maxItems: 8, items: createObjectSchema({ name: { type: 'string' }, quantity: { type: 'integer' } }) },
})

const llm = await loadModel({ model, n_ctx: 2048 })
console.log(`${text}\n`)

const messages = [
  { role: 'system', content: `Extract the order as JSON with the keys ${json_schema.required.join(', ')}.` },
  { role: 'user', content: text },
]
const stream = llm.stream({ messages, json_schema, temperature: 0, n_predict: 400, on_limit: 'close' })
for await (const { token } of stream) process.stdout.write(token)

const { timings, draft_tokens_accepted } = await stream.result
console.log(`\n\n${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(0)} tokens a second, ${draft_tokens_accepted} of them drafted`)
await llm.release()
