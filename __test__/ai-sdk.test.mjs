import assert from 'node:assert/strict'
import { copyFileSync, existsSync } from 'node:fs'
import { test } from 'node:test'
import { cosineSimilarity, embed, embedMany, generateText, Output, rerank, stepCountIs, streamText, tool } from 'ai'
import { createTramline, tramline } from 'tramline/ai-sdk'
import { z } from 'zod'
import { createChatRequest, loadTestModel, MODEL, useSharedModel } from './support/model.mjs'
import { createDecoder, createEncoder, writeModel } from './support/tiny.mjs'

const shared = useSharedModel()
const call = (options) => ({ model: tramline(shared.llm), temperature: 0, onError() {}, ...options })
const ORDER = 'Extract the quantity and the city as JSON: "Send 12 steel frames to Bristol."'
const schema = z.object({ quantity: z.int(), city: z.enum(['Bristol', 'Oslo']) })
const ENDLESS = { prompt: 'Tell a story.', providerOptions: { tramline: { regex: '[a-z ]{5000}', speculative: false } } }

async function collect(stream) {
  const items = []
  for await (const item of stream) items.push(item)
  return items
}

test('text, its settings and its counts are those of the direct call', async () => {
  const prompt = 'Name three fruits.'
  const direct = await shared.llm.completion({
    messages: [{ role: 'system', content: 'Be brief.' }, { role: 'user', content: prompt }],
    temperature: 1.5, top_k: 30, top_p: 0.9, penalty_present: 0.5, penalty_freq: 0.3, seed: 7, n_predict: 12, ignore_eos: true,
  })
  const settings = { temperature: 1.5, topK: 30, topP: 0.9, presencePenalty: 0.5, frequencyPenalty: 0.3, seed: 7, maxOutputTokens: 12 }
  const options = call({ system: 'Be brief.', prompt, ...settings, providerOptions: { tramline: { ignore_eos: true } } })
  const { text, finishReason, usage } = await generateText(options)
  assert.deepEqual([text, finishReason, usage.inputTokens, usage.outputTokens], [direct.content, 'length', direct.tokens_evaluated, 12])

  const pieces = await collect(streamText(options).textStream)
  assert.ok(pieces.length > 1)
  assert.equal(pieces.join(''), text)
  const stop = text.slice(10, 14)
  assert.equal((await generateText({ ...options, stopSequences: [stop] })).text, text.slice(0, text.indexOf(stop)))
})

test('structured output fits, whole or streamed', async () => {
  const order = { quantity: 12, city: 'Bristol' }
  assert.deepEqual((await generateText(call({ prompt: ORDER, output: Output.object({ schema }) }))).output, order)
  // A draft from the first answer could yield the second in one chunk.
  const providerOptions = { tramline: { speculative: false } }
  const partials = await collect(streamText(call({ prompt: ORDER, output: Output.object({ schema }), providerOptions })).partialOutputStream)
  assert.ok(partials.length > 1)
  assert.deepEqual(partials.at(-1), order)
  assert.match((await generateText(call({ prompt: 'Is ice hot?', output: Output.choice({ options: ['yes', 'no'] }) }))).output, /^(yes|no)$/)
})

test('a tool is called with fitting input, and the model is shown its result', async () => {
  const tools = { set_timer: tool({ description: 'Sets a timer', inputSchema: z.object({ minutes: z.int().min(5).max(9) }), execute: () => ({ ticket: 'ZX81' }) }) }
  const prepareStep = ({ stepNumber }) => ({ toolChoice: stepNumber === 0 ? { type: 'tool', toolName: 'set_timer' } : 'none' })
  const options = call({ prompt: 'Set a timer for 7 minutes.', tools, prepareStep, stopWhen: stepCountIs(2), maxOutputTokens: 40 })

  const { steps } = await generateText(options)
  const [{ toolName, input, toolCallId: id }] = steps[0].toolCalls
  assert.deepEqual([toolName, input, steps[0].finishReason], ['set_timer', { minutes: 7 }, 'tool-calls'])
  const messages = [
    ...createChatRequest(options.prompt).messages,
    { role: 'assistant', content: '', tool_calls: [{ type: 'function', id, function: { name: toolName, arguments: '{"minutes":7}' } }] },
    { role: 'tool', tool_call_id: id, name: toolName, content: '{"ticket":"ZX81"}' },
  ]
  const described = [{ type: 'function', function: { name: toolName, description: 'Sets a timer', parameters: await tools.set_timer.inputSchema['~standard'].jsonSchema.input({ target: 'draft-07' }) } }]
  described[0].function.parameters.additionalProperties = false
  assert.equal(steps[1].usage.inputTokens, (await shared.llm.completion({ messages, tools: described, tool_choice: 'none', n_predict: 0 })).tokens_evaluated)

  const parts = await collect(streamText(options).fullStream)
  const ofType = (wanted) => parts.filter(({ type }) => type === wanted)
  assert.deepEqual(JSON.parse(ofType('tool-input-delta').map(({ delta }) => delta).join('')), input)
  assert.deepEqual([ofType('tool-result').map(({ output }) => output), ofType('error')], [[{ ticket: 'ZX81' }], []])
})

test('thinking arrives as reasoning', async () => {
  const thinking = { thinking_start_tag: '<think>', thinking_end_tag: '</think>', thinking_forced_open: true, thinking_budget_tokens: 6 }
  const options = call({ prompt: ORDER, output: Output.object({ schema }), providerOptions: { tramline: thinking } })
  const { reasoningText, text } = await generateText(options)
  assert.ok(reasoningText && schema.parse(JSON.parse(text)))
  const streamed = streamText(options)
  assert.deepEqual([await streamed.reasoningText, await streamed.text], [reasoningText, text])
})

test("an abort rejects with the signal's reason, and frees the model", async () => {
  const reason = new Error('enough')
  await assert.rejects(generateText(call({ ...ENDLESS, abortSignal: AbortSignal.abort(reason) })), reason)
  await assert.rejects(generateText(call({ ...ENDLESS, abortSignal: AbortSignal.timeout(100) })), { name: 'TimeoutError' })

  const stopper = new AbortController()
  const parts = await collect(streamText(call({ ...ENDLESS, abortSignal: stopper.signal, onChunk: () => stopper.abort() })).fullStream)
  assert.equal(parts.at(-1).type, 'abort')
})

test('cancelling the stream stops the completion', async (t) => {
  // Without the abort the first completion would never end, and the second would wait for it.
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()), ctx_shift: true })
  const { stream } = await tramline(llm).doStream({ providerOptions: { tramline: { ignore_eos: true } }, prompt: [{ role: 'system', content: 'Go on.' }] })
  for await (const { type } of stream) if (type === 'text-delta') break
  assert.equal((await llm.completion({ prompt: 'a', choices: ['ok'], signal: AbortSignal.timeout(60_000) })).text, 'ok')
})

test('what cannot be honoured is refused with its code', async () => {
  const picture = [{ role: 'user', content: [{ type: 'file', mediaType: 'image/png', data: new URL('https://example.invalid/a.png') }] }]
  await assert.rejects(generateText(call({ messages: picture })), { code: 'ERR_IMAGE_NOT_ALLOWED' })
  const recording = [{ role: 'user', content: [{ type: 'file', mediaType: 'audio/wav', data: new Uint8Array(4) }] }]
  await assert.rejects(generateText(call({ messages: recording })), { code: 'ERR_UNSUPPORTED' })
  const mistyped = call({ prompt: 'a', providerOptions: { tramline: { top_q: 1 } } })
  await assert.rejects(generateText(mistyped), { code: 'ERR_INVALID_OPTION' })
  assert.equal((await collect(streamText(mistyped).fullStream)).find(({ type }) => type === 'error').error.code, 'ERR_INVALID_OPTION')
  assert.throws(() => tramline(shared.llm, { n_ctx: 8 }), { code: 'ERR_INVALID_ARGUMENT' })
})

test('embeddings and reranking', async (t) => {
  const model = tramline.embeddingModel(shared.llm)
  const values = ['The kitten chased a mouse.', 'A cat hunted the rat.', 'Interest rates rose in March.']
  const { embeddings: [kitten, cat, rates] } = await embedMany({ model, values })
  assert.ok(cosineSimilarity(kitten, cat) > cosineSimilarity(kitten, rates))
  assert.deepEqual([kitten, cat, rates], (await shared.llm.embedding(values)).map(({ embedding }) => [...embedding]))

  const [provider, path] = [createTramline(), writeModel(t, createEncoder())]
  t.after(() => provider.release())
  assert.equal((await embed({ model: provider.embeddingModel(path), value: 'a b' })).embedding.length, 32)
  const { ranking } = await rerank({ model: provider.rerankingModel(path), query: 'a', documents: ['b', 'c d', 'e'], topN: 2 })
  assert.ok(ranking.length === 2 && ranking[0].score > ranking[1].score)
})

test('a named model loads once, again after a release, and again after a failure', async (t) => {
  const provider = createTramline({ n_ctx: 256 })
  t.after(() => provider.release())
  const cached = async (model, settings) => (await generateText({ model: provider(model, settings), prompt: 'hi', maxOutputTokens: 1 })).usage.inputTokenDetails.cacheReadTokens > 0
  assert.deepEqual([await cached(MODEL), await cached(MODEL, { n_ctx: undefined })], [false, true])
  await provider.release()
  assert.equal(await cached(MODEL), false)

  const path = writeModel(t, createDecoder())
  assert.ok(!existsSync(`${path}.later`))
  await assert.rejects(cached(`${path}.later`), { code: 'ERR_MODEL_NOT_FOUND' })
  copyFileSync(path, `${path}.later`)
  assert.equal(await cached(`${path}.later`), false)
})

test("version 7's reasoning option switches thinking", async () => {
  const chat_template = "{{ raise_exception('on' if enable_thinking else 'off') if messages[0].content == 'Hi' else messages[0].content }}"
  const options = { prompt: [{ role: 'user', content: [{ type: 'text', text: 'Hi' }] }], providerOptions: { tramline: { chat_template } } }
  for (const [reasoning, message] of [['none', /: off/], ['high', /: on/], ['provider-default', /: on/]])
    await assert.rejects(tramline(shared.llm).doGenerate({ ...options, reasoning }), { message })
})
