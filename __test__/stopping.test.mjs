import assert from 'node:assert/strict'
import { getEventListeners } from 'node:events'
import { test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'
import { loadModel } from 'tramline'
import { LONG_RUNNING_REQUEST, MODEL, useSharedModel } from './support/model.mjs'

const shared = useSharedModel({ n_ctx: 8192 })
const SHORT_REQUEST = { prompt: 'The capital of France is', temperature: 0, n_predict: 8 }
const createLiteralRequest = (text) => ({ prompt: 'Say:', grammar: `root ::= "${text}"` })
const assertModelUsable = async () => assert.equal((await shared.llm.completion(createLiteralRequest('ok'))).text, 'ok')

test('abort-during-prompt', async (t) => {
  const result = await shared.llm.completion({ prompt: ' cat dog'.repeat(3500), signal: AbortSignal.timeout(50) })
  assert.deepEqual([result.finish_reason, result.interrupted, result.text], ['abort', true, ''])
  // The prefix cache hit of the same prompt measures how many tokens the aborted prefill evaluated.
  const probe = await shared.llm.completion({ prompt: ' cat dog'.repeat(1750), n_predict: 0 })
  assert.ok(probe.tokens_cached < 3499, `${probe.tokens_cached} tokens were evaluated`)

  const fresh = await loadModel({ model: MODEL, n_ctx: 8192 })
  t.after(() => fresh.release())
  assert.equal((await shared.llm.completion(SHORT_REQUEST)).text, (await fresh.completion(SHORT_REQUEST)).text)
})

test('abort-from-token-callback', async () => {
  const controller = new AbortController()
  for (const stop of [() => shared.llm.stopCompletion(), () => controller.abort()]) {
    const chunks = []
    const options = { ...LONG_RUNNING_REQUEST, n_predict: 500, speculative: true, signal: controller.signal }
    const result = await shared.llm.completion(options, ({ token }) => chunks.push(token) === 3 && stop())
    assert.deepEqual([chunks.length, result.text, result.finish_reason, result.complete], [3, chunks.join(''), 'abort', false])
  }

  const error = new Error('callback error')
  let callCount = 0
  await assert.rejects(shared.llm.completion(LONG_RUNNING_REQUEST, () => ++callCount === 3 && assert.fail(error)), (thrown) => thrown === error)
  assert.equal(callCount, 3)
  await assert.rejects(shared.llm.completion(LONG_RUNNING_REQUEST, () => Promise.reject(error)), (thrown) => thrown === error)
  await assertModelUsable()
})

test('a stop between chunks returns the text that was delivered', async () => {
  for (const delay of [0, 1, 3, 10, 30]) {
    let [text, stopped] = ['', false]
    const result = shared.llm.completion(LONG_RUNNING_REQUEST, ({ token }) => {
      assert.ok(!stopped)
      text += token
    })
    await sleep(delay)
    shared.llm.stopCompletion()
    stopped = true
    assert.equal((await result).text, text)
  }
})

test('stopCompletion stops only the running completion, and a signal only its own', async () => {
  shared.llm.stopCompletion()
  const controller = new AbortController()
  const [running, next] = [shared.llm.completion(LONG_RUNNING_REQUEST), shared.llm.completion(createLiteralRequest('next'))]
  const queued = shared.llm.completion({ ...LONG_RUNNING_REQUEST, signal: controller.signal })
  controller.abort()
  assert.equal((await queued).finish_reason, 'abort')
  shared.llm.stopCompletion()
  assert.deepEqual([(await running).finish_reason, (await next).text], ['abort', 'next'])
  assert.equal((await shared.llm.completion({ ...LONG_RUNNING_REQUEST, signal: controller.signal })).text, '')
})

test('the abort listener is removed after a completion', async () => {
  const { signal } = new AbortController()
  await shared.llm.completion({ ...SHORT_REQUEST, signal })
  assert.deepEqual(getEventListeners(signal, 'abort'), [])
})

test('concurrent-completions', async () => {
  const texts = ['alpha one', 'bravo two', 'charlie three']
  const streamed = ['', '', '']
  const results = await Promise.all(texts.map((text, index) => shared.llm.completion(createLiteralRequest(text), ({ token }) => (streamed[index] += token))))
  assert.deepEqual([results.map(({ text }) => text), streamed], [texts, texts])
})

test('stopCompletion spares a completion that waits behind clearCache', async () => {
  const [running, , waiting] = [shared.llm.completion(LONG_RUNNING_REQUEST), shared.llm.clearCache(), shared.llm.completion(createLiteralRequest('next'))]
  shared.llm.stopCompletion()
  assert.deepEqual([(await running).finish_reason, (await waiting).text], ['abort', 'next'])
})

test('an abort resolves while an async onToken is pending', async () => {
  for (const request of [LONG_RUNNING_REQUEST, createLiteralRequest('ok')]) {
    const controller = new AbortController()
    const onToken = () => new Promise(() => setTimeout(() => controller.abort(), 200))
    const result = await shared.llm.completion({ ...request, signal: controller.signal }, onToken)
    assert.equal(result.finish_reason, 'abort')
  }
  await assertModelUsable()
})

test('an aborted result has the prefill, and the probabilities of tokens whose text was withheld', async () => {
  const early = await shared.llm.completion({ prompt: 'a', prefill_text: 'bc', signal: AbortSignal.abort() })
  assert.deepEqual([early.content, early.text], ['bc', ''])

  const request = { prompt: 'a', regex: 'a{5000}', stop: [`${'a'.repeat(6000)}b`], n_probs: 1, speculative: false }
  const [controller, { parallel }] = [new AbortController(), shared.llm]
  const { promise } = await parallel.completion({ ...request, signal: controller.signal })
  while (parallel.getStatus().requests[0].tokens_generated < 3) await sleep(5)
  controller.abort()
  const { completion_probabilities, tokens_predicted } = await promise
  assert.ok(completion_probabilities.length >= tokens_predicted)
})

test('a prompt that is far too long is refused without being tokenized entirely', async () => {
  await assert.rejects(shared.llm.completion({ prompt: ' cat'.repeat(2e6) }), { code: 'ERR_PROMPT_TOO_LONG', message: /8000000 bytes.*8192/ })
})
