import assert from 'node:assert/strict'
import { test } from 'node:test'
import { createChatRequest, loadTestModel, LONG_RUNNING_REQUEST, useSharedModel } from './support/model.mjs'
import { createDecoder, writeModel } from './support/tiny.mjs'

const shared = useSharedModel({ n_parallel: 4 })
const SYSTEM_MESSAGE = { role: 'system', content: 'You describe animals for a picture book. Answer briefly, and always as JSON with the one key that is asked for.' }
const createAnimalRequest = (animal, seed) => ({
  messages: [SYSTEM_MESSAGE, { role: 'user', content: `Describe the ${animal}.` }],
  json_schema: { type: 'object', properties: { [animal]: { type: 'string', maxLength: 60 } }, required: [animal] },
  seed,
})
const REQUESTS = ['fox', 'heron', 'otter', 'mole', 'wasp', 'seal'].map(createAnimalRequest)

test('concurrent requests are batched and share a prefix, and each output is batch-invariant', async (t) => {
  const order = []
  const batched = await Promise.all(REQUESTS.map((request, index) => shared.llm.completion(request, () => order.push(index))))
  assert.notDeepEqual(order, order.toSorted())
  assert.ok(batched.slice(1).every(({ tokens_cached }) => tokens_cached > 25))

  const llm = await loadTestModel(t)
  const sequential = await Promise.all(REQUESTS.map((request) => llm.completion(request)))
  assert.deepEqual(batched.map(({ text }) => text), sequential.map(({ text }) => text))
})

test('the maximum n_parallel works with a small n_ctx', async (t) => {
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()), n_parallel: 128, n_ctx: 200 })
  const words = Array.from({ length: 150 }, (_, index) => `word ${index}`)
  assert.deepEqual(await Promise.all(words.map(async (word) => (await llm.completion({ prompt: word, choices: [word] })).text)), words)
})

test('stopCompletion aborts all running requests, and queued requests proceed', async () => {
  const startedIndices = new Set()
  const createStopCallback = (index) => () => startedIndices.add(index).size === 4 && shared.llm.stopCompletion()
  const calls = [...[0, 1, 2, 3].map((index) => shared.llm.completion(LONG_RUNNING_REQUEST, createStopCallback(index))), shared.llm.completion(REQUESTS[0])]
  assert.deepEqual((await Promise.all(calls)).map(({ finish_reason }) => finish_reason), ['abort', 'abort', 'abort', 'abort', 'stop'])
})

test("llama.node's parallel calls report their requests and can stop one", async (t) => {
  const { parallel } = await loadTestModel(t)
  await assert.rejects(parallel.enable({ n_parallel: 9 }), { code: 'ERR_INVALID_OPTION', message: /loadModel/ })
  assert.deepEqual([parallel.isEnabled(), await parallel.enable({ n_parallel: 2 }), parallel.isEnabled()], [false, true, true])
  const statuses = []
  parallel.subscribeToStatus((status) => statuses.push(status))

  const ids = new Set()
  const longRunning = await parallel.completion(LONG_RUNNING_REQUEST)
  const others = await Promise.all([1, 2].map(() => parallel.completion({ ...createChatRequest('Hi'), n_predict: 3 }, (id) => ids.add(id))))
  const results = await Promise.all(others.map(({ promise }) => promise))
  assert.deepEqual([results.map(({ requestId }) => requestId), results[0].stopped_limit], [[...ids], true])
  assert.ok(statuses.some(({ active_slots, queued_requests }) => active_slots === 2 && queued_requests === 1))
  assert.deepEqual(parallel.getStatus().requests.map(({ request_id, state }) => [request_id, state]), [[longRunning.requestId, 'generating']])

  longRunning.stop()
  await assert.rejects(longRunning.promise, { code: 'ERR_ABORTED' })
  assert.equal((await (await parallel.embedding('a cat')).promise).embedding.length, 576)
  assert.deepEqual(parallel.getStatus(), { n_parallel: 2, active_slots: 0, queued_requests: 0, requests: [] })
})
