// Uses only llama.node's API. Prints what must have the same shape in any library, and what must be equal.
const { join } = require('node:path')

const [library, model, folder] = process.argv.slice(2)
const llama = require(library)

async function main() {
  const context = await llama.loadModel({ model, n_ctx: 512, n_gpu_layers: 0, n_parallel: 2, use_mlock: false })
  const bench = await context.bench(4, 2, 1, 1)
  context.clearCache()

  const messages = [{ role: 'user', content: 'What is the capital of France?' }]
  const greedy = { temperature: 0, xtc_probability: 0, n_predict: 6 }
  const chunks = []
  const chat = await context.completion({ ...greedy, messages, n_probs: 2 }, (chunk) => chunks.push(chunk))
  const stopped = await context.completion({ ...greedy, prompt: 'one, two, three,', stop: [' five'] })
  const chosen = await context.completion({ ...greedy, prompt: 'Is snow white? Answer:', grammar: 'root ::= " Yes" | " No"' })
  const prefilled = await context.completion({ ...greedy, prompt: 'one, two, three', prefill_text: ' three', n_predict: 2 })
  const schema = { type: 'object', properties: { city: { enum: ['Paris', 'Oslo'] } }, required: ['city'] }
  const json = await context.completion({ ...greedy, messages, n_predict: 40, response_format: { type: 'json_schema', json_schema: { schema } } })
  await context.saveSession(join(folder, 'session'))
  await context.loadSession(join(folder, 'session'))

  const formatted = context.getFormattedChat(messages)
  const tokenized = await context.tokenize('Grüße, world')
  const [info, fileInfo] = [context.getModelInfo(), await llama.loadLlamaModelInfo(model)]
  const values = {
    texts: [chat.text, chunks.map(({ token }) => token).join(''), stopped.text, chosen.text, prefilled.text, prefilled.content],
    stops: [chat.stopped_limited, stopped.stopped_words, stopped.stopping_word],
    object: JSON.parse(json.text),
    prompts: [formatted.prompt, context.getFormattedChat(messages, undefined, { jinja: false }).prompt],
    tokens: [[...tokenized.tokens], await context.detokenize([...tokenized.tokens])],
    info: [info.nEmbd, info.nParams, info.size, info.chatTemplates, info.metadata, fileInfo],
    abilities: [context.isJinjaSupported(), context.isLlamaChatSupported(), context.isMultimodalEnabled(), context.getLoadedLoraAdapters()],
  }
  const system = [context.getSystemInfo(), context.getUsedDevices(), await llama.getBackendDevicesInfo(), { ...llama.BuildInfo }]

  await context.parallel.enable({ n_parallel: 2 })
  const queued = await context.parallel.completion({ ...greedy, messages })
  const parallel = await queued.promise
  const status = { ...context.parallel.getStatus(), requests: [] }
  values.texts.push(parallel.text)
  context.parallel.disable()
  await context.release()

  const embedder = await llama.loadModel({ model, n_ctx: 512, embedding: true, pooling_type: 'mean' })
  const { embedding } = await embedder.embedding('a cat')
  values.embedding = [embedding.constructor.name, embedding.length]
  await embedder.release()

  const shapes = { bench, chat, chunk: chunks[0], stopped, formatted, tokenized, info, system: { ...system }, queued, parallel, status }
  console.log(`\n${JSON.stringify({ shapes, values })}`)
}

main().then(() => process.exit(0))
