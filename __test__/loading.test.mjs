import assert from 'node:assert/strict'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { pathToFileURL } from 'node:url'
import { loadModel, TramlineError } from 'tramline'
import { createCheckpoint } from './support/checkpoint.mjs'
import { convertCheckpoint, assertGenerates } from './support/mock-hub.mjs'
import { createChatRequest, createTemporaryDirectory, MODEL } from './support/model.mjs'

test('loading reports progress and does not block the event loop', async () => {
  const percents = []
  let hasEventLoopRun = false
  const llm = await loadModel({ model: MODEL }, (percent) => {
    if (percent === 0) setImmediate(() => (hasEventLoopRun = true))
    percents.push(percent)
  })
  assert.ok(hasEventLoopRun)
  assert.deepEqual([percents[0], percents.at(-1)], [0, 100])
  assert.ok(percents.every((percent, index) => Number.isInteger(percent) && percent > (percents[index - 1] ?? -1)))
  assert.match((await llm.completion({ ...createChatRequest('What is the capital of France?'), n_predict: 16 })).text, /Paris/)
  await llm[Symbol.asyncDispose]()
  await assert.rejects(llm.tokenize('a'), { code: 'ERR_RELEASED' })
})

test('a signal or a throwing callback aborts loading', async () => {
  await assert.rejects(loadModel({ model: MODEL, signal: AbortSignal.abort() }), { code: 'ERR_ABORTED' })
  for (const abortPercent of [0, 100]) {
    const controller = new AbortController()
    await assert.rejects(loadModel({ model: MODEL, signal: controller.signal }, (percent) => percent === abortPercent && controller.abort()), { code: 'ERR_ABORTED' })
  }
  const error = new Error('callback error')
  await assert.rejects(loadModel({ model: MODEL }, () => assert.fail(error)), (thrown) => thrown === error)
})

test('invalid options reject with a code and the name of the option', async () => {
  const cases = [
    [undefined, /options/],
    ['model.gguf', /options/],
    [{}, /model/],
    [{ model: 7 }, /model/],
    [{ model: MODEL, n_ctx: -1 }, /n_ctx/],
    [{ model: MODEL, n_ctx: NaN }, /n_ctx is NaN/],
    [{ model: MODEL, n_threads: 1e6 }, /n_threads/],
    [{ model: MODEL, n_gpu_layer: 1 }, /n_gpu_layer/],
    [{ model: MODEL, cache_type_k: 'q3' }, /cache_type_k/],
    [{ model: MODEL, cpu_mask: '1-x' }, /cpu_mask/],
    [{ model: MODEL, cpu_mask: '3-1' }, /cpu_mask/],
    [{ model: MODEL, devices: ['Abacus'] }, /Abacus.*CPU/],
    [{ model: MODEL, signal: new AbortController() }, /signal/],
  ]
  for (const [options, message] of cases) await assert.rejects(loadModel(options), { constructor: TramlineError, code: /^ERR_INVALID_/, message })
})

test('a file loads by path or URL, and an invalid file is rejected', async (t) => {
  const [path, gguf] = [join(createTemporaryDirectory(t), 'tiny.gguf'), await convertCheckpoint(t, createCheckpoint())]
  await assert.rejects(assertGenerates(path), { code: 'ERR_MODEL_NOT_FOUND', message: /tiny\.gguf/ })
  for (const content of ['', 'not a model', gguf.subarray(0, 100), gguf.subarray(0, -1000)]) {
    writeFileSync(path, content)
    await assert.rejects(assertGenerates(path), { code: 'ERR_MODEL_INVALID' })
  }
  writeFileSync(path, gguf)
  for (const model of [path, pathToFileURL(path), pathToFileURL(path).href]) await assertGenerates(model)
  await assertGenerates(path, { model_draft: pathToFileURL(path), use_mmap: false, no_extra_bufts: true })
})
