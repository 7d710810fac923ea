#!/usr/bin/env node
// Times each feature on a small and a large input, in Tramline and then in llama-server.
//
//   node bench/features.mjs --model M.gguf --server BIN --templates DIR [--embedder E.gguf] [--ranker R.gguf] [--only a,b]
//
// --templates is llama.cpp's models/templates. The model must use ChatML. Each input runs once, so no cache can replay
// an output. Where output lengths can differ, the ratio is per visible character.
import { readFileSync, writeFileSync } from 'node:fs'
import { availableParallelism } from 'node:os'
import { join } from 'node:path'
import { parseArgs } from 'node:util'
import { loadLlamaModelInfo, loadModel } from 'tramline'
import { writeGguf } from '../__test__/support/gguf.mjs'
import { createRandom } from '../__test__/support/random.mjs'
import { startServer } from './server.mjs'
import {
  countVisibleCharacters, createArray, createMessages, createObjectSchema, createScratchDirectory, createStringOptions, formatChatml, mapConcurrently,
  timeCall,
} from './support.mjs'

const { values: args } = parseArgs({ options: createStringOptions(['model', 'server', 'templates', 'embedder', 'ranker', 'only']) })
const threadCount = availableParallelism()
const scratchDirectory = createScratchDirectory()
const sessionPath = join(scratchDirectory, 'tramline-session')

const { nextInt, choose, nextSigned } = createRandom(7)
const createShipment = () =>
  `Crate ${1000 + nextInt(9000)} of ${choose(['lentils', 'copper wire', 'roof tiles', 'wool', 'printer ink', 'olive oil'])} went to ` +
  `${choose(['Gdansk', 'Porto', 'Tartu', 'Cork', 'Bilbao', 'Graz', 'Aarhus'])} and weighed ${10 + nextInt(900)} kg.`
const createShipments = (count) => createArray(count, createShipment).join(' ')
const CRATE_SCHEMA = createObjectSchema({ crate: { type: 'integer' }, goods: { type: 'string' }, city: { type: 'string' }, kg: { type: 'integer' } }, { additionalProperties: false })

const createExtractionRequest = (count) => ({
  messages: createMessages('Write each shipment as JSON with the keys crate, goods, city and kg.', createShipments(count)),
  json_schema: count === 1 ? CRATE_SCHEMA : { type: 'array', items: CRATE_SCHEMA, minItems: count, maxItems: count },
  // The peer's prompt has no description of the schema.
  temperature: 0, n_predict: 1000, schema_in_prompt: false,
})
const toPromptRequest = ({ messages, ...options }) => ({ prompt: formatChatml(messages), ...options })
const createStoryRequest = (n_predict, sampling) =>
  toPromptRequest({ messages: createMessages('You tell stories.', `Tell the story of this: ${createShipment()}`), n_predict, ignore_eos: true, seed: 1, ...sampling })
const createTools = (count) =>
  createArray(count, (index) => ({ type: 'function', function: { name: index ? `audit_${index}` : 'log_shipment', description: index ? `Audits depot ${index}.` : 'Logs a shipment.', parameters: CRATE_SCHEMA } }))
const createTemplateSetup = (name) => ({ load: { chat_template: readFileSync(join(args.templates, name), 'utf8') }, flags: ['--chat-template-file', join(args.templates, name)] })

/** Writes a LoRA adapter of rank 16 for every query and attention output projection. */
async function createAdapterSetup() {
  const info = await loadLlamaModelInfo(args.model)
  const [layerCount, width, lora] = [Number(info['llama.block_count']), Number(info['llama.embedding_length']), join(scratchDirectory, 'adapter.gguf')]
  const shapes = createArray(layerCount, (layer) => ['q', 'output'].flatMap((part) => [[`blk.${layer}.attn_${part}.weight.lora_a`, [width, 16]], [`blk.${layer}.attn_${part}.weight.lora_b`, [16, width]]]))
  writeFileSync(lora, writeGguf({ 'general.type': 'adapter', 'general.architecture': 'llama', 'adapter.type': 'lora' }, Object.fromEntries(shapes.flat()), () => 0.002 * nextSigned()))
  return { load: { lora }, flags: ['--lora', lora] }
}

const joinCallArguments = ({ tool_calls = [] }) => tool_calls.map((call) => call.function.arguments).join('')

/** Each kind of call, for Tramline and for the server. If it returns a text, the time is divided by that text's length. */
const CALLS = {
  text: [async (llm, input) => (await llm.completion(input)).text, async (server, input) => (await server.postJson('/completion', input)).content],
  fixedLength: [async (llm, input) => void (await llm.completion(input)), async (server, input) => void (await server.postJson('/completion', input))],
  stream: [
    async (llm, input) => {
      const stream = llm.stream(input)
      for await (const { partial } of stream) void partial
      return (await stream.result).text
    },
    async (server, input) => {
      const events = await (await server.post('/completion', { ...input, stream: true })).text()
      return Array.from(events.matchAll(/^data: (\{.*)$/gm), ([, event]) => JSON.parse(event).content).join('')
    },
  ],
  chat: [
    async (llm, input) => {
      const result = await llm.completion(input)
      return (result.reasoning_content ?? '') + result.content + joinCallArguments(result)
    },
    async (server, { json_schema: schema, ...input }) => {
      const response_format = schema && { type: 'json_schema', json_schema: { schema } }
      const { message } = (await server.postJson('/v1/chat/completions', { ...input, response_format })).choices[0]
      return (message.reasoning_content ?? '') + (message.content ?? '') + joinCallArguments(message)
    },
  ],
  session: [
    async (llm) => void (await llm.saveSession(sessionPath).then(() => llm.loadSession(sessionPath))),
    async (server) => {
      for (const action of ['save', 'restore']) await server.postJson(`/slots/0?action=${action}`, { filename: 'server-session' })
    },
  ],
  embedding: [async (llm, text) => (await llm.embedding(text)).embedding, async (server, content) => (await server.postJson('/embedding', { content }))[0].embedding[0]],
  embeddingList: [
    async (llm, texts) => (await llm.embedding(texts)).flatMap(({ embedding }) => [...embedding]),
    async (server, content) => (await server.postJson('/embedding', { content })).toSorted((a, b) => a.index - b.index).flatMap(({ embedding }) => embedding[0]),
  ],
  rerank: [
    async (llm, { query, documents }) => (await llm.rerank(query, documents)).toSorted((a, b) => a.index - b.index).map(({ score }) => score),
    async (server, input) => (await server.postJson('/rerank', input)).results.toSorted((a, b) => a.index - b.index).map(({ relevance_score }) => relevance_score),
  ],
}

const createExtractionPrompts = (requestCount, recordCount) => createArray(requestCount, () => toPromptRequest(createExtractionRequest(recordCount)))
const defineFeature = (call, small, large, options) => ({ call, small, large, ...options })
const createRerankRequest = (count) => ({ query: 'Which crate went to Porto?', documents: createArray(count, () => createShipments(3)) })
const createToolRequest = (count) => ({
  messages: createMessages('You log shipments.', createShipment()),
  tools: createTools(count), tool_choice: 'required', parallel_tool_calls: false, temperature: 0, n_predict: 100,
})
const createThinkingRequest = (budget) => ({ ...createExtractionRequest(1), thinking_budget_tokens: budget, chat_template_kwargs: { enable_thinking: true } })
const EXTRA_SAMPLERS = { dry_multiplier: 0.8, xtc_probability: 0.5, top_n_sigma: 2 }

/** Each setup loads both engines once. */
const SETUPS = [
  {
    flags: ['--slot-save-path', scratchDirectory],
    features: {
      completion: defineFeature('text', createExtractionPrompts(3, 1), createExtractionPrompts(1, 8)),
      stream: defineFeature('stream', createExtractionPrompts(3, 1), createExtractionPrompts(1, 8)),
      messages: defineFeature('chat', createArray(3, () => createExtractionRequest(1)), [createExtractionRequest(8)]),
      'default sampling': defineFeature('fixedLength', [createStoryRequest(100)], [createStoryRequest(1000)]),
      'DRY, XTC, sigma': defineFeature('fixedLength', [createStoryRequest(30, EXTRA_SAMPLERS)], [createStoryRequest(200, EXTRA_SAMPLERS)]),
      'Mirostat, n_probs': defineFeature('fixedLength', [createStoryRequest(30, { mirostat: 2, n_probs: 5 })], [createStoryRequest(200, { mirostat: 2, n_probs: 5 })]),
      prompt: defineFeature('fixedLength', [{ prompt: createShipments(12), n_predict: 1 }], [{ prompt: createShipments(122), n_predict: 1 }], { after: 'session' }),
    },
  },
  { setup: () => createTemplateSetup('Qwen-Qwen2.5-7B-Instruct.jinja'), features: { tools: defineFeature('chat', createArray(2, () => createToolRequest(1)), createArray(2, () => createToolRequest(12))) } },
  { setup: () => createTemplateSetup('Qwen-QwQ-32B.jinja'), features: { reasoning: defineFeature('chat', [createThinkingRequest(16)], [createThinkingRequest(128)]) } },
  { setup: createAdapterSetup, features: { LoRA: defineFeature('text', createExtractionPrompts(3, 1), createExtractionPrompts(1, 8)) } },
  {
    load: { n_parallel: 4 }, flags: ['-np', 4],
    features: { parallel: defineFeature('text', createExtractionPrompts(8, 1), createExtractionPrompts(8, 4), { isConcurrent: true }) },
  },
  args.embedder && {
    model: args.embedder, load: { embedding: true }, flags: ['--embedding', '-c', 512],
    features: { embedding: defineFeature('embedding', createArray(50, createShipment), createArray(10, () => createShipments(22))) },
  },
  args.embedder && {
    model: args.embedder, flags: ['--embedding', '-np', 16, '-c', 8192],
    features: { 'embedding list': defineFeature('embeddingList', [createArray(200, createShipment)], [createArray(20, () => createShipments(22))]) },
  },
  args.ranker && {
    model: args.ranker, load: { pooling_type: 'rank' }, flags: ['--rerank', '-np', 4, '-c', 2048],
    features: { rerank: defineFeature('rerank', createArray(5, () => createRerankRequest(4)), [createRerankRequest(100)]) },
  },
]

/** Runs every feature of a setup on one engine. `engineIndex` is 0 for Tramline and 1 for the server. */
async function measureFeatures(engine, engineIndex, features) {
  const rows = {}
  async function timeInputs(name, call, inputs, isConcurrent) {
    const { ms, result: outputs } = await timeCall(() => mapConcurrently(inputs, isConcurrent ? inputs.length : 1, (input) => CALLS[call][engineIndex](engine, input)))
    rows[name] = { ms, outputs }
  }
  for (const [name, feature] of features) {
    const warmUpInput = { embedding: 'warm', embeddingList: ['warm'], rerank: { query: 'warm', documents: ['up'] } }[feature.call]
    await (warmUpInput ? CALLS[feature.call][engineIndex](engine, warmUpInput) : CALLS.fixedLength[engineIndex](engine, { prompt: 'Warm up.', n_predict: 4 }))
    for (const size of ['small', 'large']) {
      await timeInputs(`${name}, ${size}`, feature.call, feature[size], feature.isConcurrent)
      if (feature.after) await timeInputs(`${feature.after}, ${size}`, feature.after, [1, 2, 3])
    }
  }
  return rows
}

const table = {}
for (const { model = args.model, setup, features, ...staticSetup } of SETUPS.filter(Boolean)) {
  const selectedFeatures = Object.entries(features).filter(([name]) => args.only?.split(',').includes(name) ?? true)
  if (selectedFeatures.length === 0) continue
  const { load, flags = [] } = (await setup?.()) ?? staticSetup
  const llm = await loadModel({ model, n_ctx: 4096, n_threads: threadCount, ...load })
  const tramlineRows = await measureFeatures(llm, 0, selectedFeatures).finally(() => llm.release())
  const server = await startServer(args.server, ['-m', model, '-c', 4096, '-t', threadCount, '-np', 1, ...flags])
  const serverRows = await measureFeatures(server, 1, selectedFeatures).finally(() => server.stop())

  for (const name of Object.keys(tramlineRows)) {
    const [tramlineRow, serverRow] = [tramlineRows[name], serverRows[name]]
    const isText = typeof tramlineRow.outputs[0] === 'string'
    const [tramlineLength, serverLength] = [tramlineRow, serverRow].map(({ outputs }) => (isText ? countVisibleCharacters(outputs) : 1))
    const numbers = [tramlineRow, serverRow].map(({ outputs }) => (isText ? [] : outputs.flatMap((output) => Array.from(output ?? []))))
    table[name] = {
      'Tramline ms': Math.round(tramlineRow.ms), 'server ms': Math.round(serverRow.ms),
      ratio: Number((serverRow.ms / serverLength / (tramlineRow.ms / Math.min(tramlineLength, serverLength))).toFixed(2)),
      ...(isText && { characters: `${tramlineLength}, ${serverLength}` }),
      ...(numbers[0].length > 0 && { 'largest difference': numbers[0].reduce((max, value, index) => Math.max(max, Math.abs(value - numbers[1][index])), 0).toPrecision(2) }),
    }
  }
}
console.table(table)
