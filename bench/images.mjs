// Times image-to-JSON requests beside llama-server, on the output of receipts.py. The engines alternate by image.
//
//   node bench/images.mjs --model M.gguf --mmproj P.gguf --server LLAMA_SERVER --receipts DIRECTORY [--count N] [--image-max-tokens N]
import { readFileSync } from 'node:fs'
import { availableParallelism } from 'node:os'
import { join } from 'node:path'
import { parseArgs } from 'node:util'
import { startServer } from './server.mjs'
import { createObjectSchema, createStringOptions, getSum, requireTramline, timeCall } from './support.mjs'

const { values: options } = parseArgs({
  options: createStringOptions(['model', 'mmproj', 'server', 'server-mmproj', 'receipts', 'count', 'image-max-tokens'], { threads: String(availableParallelism()) }),
})
const { model, mmproj, threads, 'image-max-tokens': maxTokens } = options
const json_schema = createObjectSchema({ shop: { type: 'string' }, date: { type: 'string' }, total: { type: 'number' } }, { additionalProperties: false })
const QUESTION = 'Give the shop, the date and the total of this receipt as JSON.'
const answers = Object.entries(JSON.parse(readFileSync(join(options.receipts, 'answers.json'), 'utf8'))).slice(0, Number(options.count ?? Infinity))

const llm = await requireTramline().loadModel({ model, mmproj, n_ctx: 4096, n_threads: Number(threads), image_max_tokens: maxTokens && Number(maxTokens) })
const serverFlags = ['-m', model, '--mmproj', options['server-mmproj'] ?? mmproj, '-c', 4096, '-t', threads, '-np', 1]
const server = await startServer(options.server, [...serverFlags, ...(maxTokens ? ['--image-max-tokens', maxTokens] : [])])
// Both engines get the same messages, so Tramline does not describe the schema in them.
const engines = {
  tramline: async (request) => (await llm.completion({ ...request, schema_in_prompt: false })).content,
  'llama-server': async (request) => (await server.postJson('/v1/chat/completions', request)).choices[0].message.content,
}

const rows = Object.keys(engines).map((engine) => ({ engine, times: [], objects: [] }))
for (const [name] of answers) {
  const url = `data:image/jpeg;base64,${readFileSync(join(options.receipts, name), 'base64')}`
  const messages = [{ role: 'user', content: [{ type: 'image_url', image_url: { url } }, { type: 'text', text: QUESTION }] }]
  for (const { engine, times, objects } of rows) {
    const { result, ms } = await timeCall(() => engines[engine]({ messages, json_schema, temperature: 0, max_tokens: 200 }))
    times.push(ms)
    // An answer that reached `max_tokens` has no right field.
    objects.push(await Promise.resolve(result).then(JSON.parse).catch(() => ({})))
    console.error(`${name} ${engine}: ${(ms / 1000).toFixed(1)} s ${JSON.stringify(objects.at(-1))}`)
  }
}
await Promise.all([llm.release(), server.stop()])

const keys = Object.keys(json_schema.properties)
const countEqualFields = (left, right) => `${getSum(left.map((object, index) => keys.filter((key) => key in object && object[key] === right[index][key]).length))} of ${keys.length * left.length}`
console.table(rows.map(({ engine, times, objects }) => ({
  engine,
  'seconds per image': Number((getSum(times) / times.length / 1000).toFixed(1)),
  'time over Tramline': Number((getSum(times) / getSum(rows[0].times)).toFixed(2)),
  'right fields': countEqualFields(objects, answers.map(([, answer]) => answer)),
  "fields equal to Tramline's": countEqualFields(objects, rows[0].objects),
})))
