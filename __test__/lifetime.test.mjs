import assert from 'node:assert/strict'
import { test } from 'node:test'
import { loadModel } from 'tramline'
import { loadTestModel, LONG_RUNNING_REQUEST, MODEL, runScript, SLOW_SCHEMA } from './support/model.mjs'
import { createDecoder, writeModel } from './support/tiny.mjs'

const LOAD_OPTIONS = { model: MODEL, n_ctx: 512 }
const LOAD_SOURCE = `const llm = await tramline.loadModel(${JSON.stringify(LOAD_OPTIONS)});`
const createCompletionSource = (onToken) => `await llm.completion(${JSON.stringify(LONG_RUNNING_REQUEST)}, ${onToken});`

test('release-while-native-work-runs', async () => {
  let llm
  for (let iteration = 0; iteration < 30; iteration++) {
    llm = await loadModel(LOAD_OPTIONS)
    const results = await Promise.all([llm.completion(LONG_RUNNING_REQUEST, () => llm.release()), llm.completion(LONG_RUNNING_REQUEST)])
    assert.deepEqual(results.map(({ finish_reason }) => finish_reason), ['abort', 'abort'])

    llm = await loadModel(LOAD_OPTIONS)
    await llm.completion({ ...LONG_RUNNING_REQUEST, n_predict: 1 })
    const [{ tokens }] = await Promise.all([llm.tokenize('a'), llm.release()])
    assert.equal(tokens.length, 1)
  }
  await llm.release()
  const calls = [llm.completion(LONG_RUNNING_REQUEST), llm.stream(LONG_RUNNING_REQUEST).result, llm.tokenize('a'), llm.detokenize([1]), llm.clearCache()]
  await Promise.all(calls.map((call) => assert.rejects(call, { code: 'ERR_RELEASED' })))
  assert.throws(() => llm.vocabulary, { code: 'ERR_RELEASED' })
})

test('worker-thread-exit', async () => {
  const createWorkerSource = (body) =>
    JSON.stringify(`const tramline = require('tramline'), { parentPort } = require('node:worker_threads'); (async () => { ${LOAD_SOURCE} ${body} })()`)
  const { stdout, stderr } = await runScript(`
    const { Worker } = require('node:worker_threads'), { once } = require('node:events')
    const first = new Worker(${createWorkerSource(createCompletionSource('() => parentPort.postMessage(0)'))}, { eval: true })
    await once(first, 'message')
    await first.terminate()
    const second = new Worker(${createWorkerSource("parentPort.postMessage((await llm.completion({ prompt: 'a', choices: ['ok'] })).text)")}, { eval: true })
    console.log(...(await once(second, 'message')))
    console.log(Object.keys(require.cache).some((path) => path.endsWith('.node')))`)
  assert.deepEqual([stdout, stderr], ['ok\nfalse\n', ''])
})

test('exit-with-model-loaded', async () => {
  const exitSources = [
    "await llm.completion({ prompt: 'a', n_predict: 2 })",
    createCompletionSource('() => process.exit(0)'),
    createCompletionSource('() => setTimeout(() => process.exit(0), 1)'),
    "setTimeout(() => process.exit(0), 20); await llm.completion({ prompt: ' cat'.repeat(500) })",
    `await tramline.loadModel(${JSON.stringify(LOAD_OPTIONS)}, (percent) => percent === 0 && setTimeout(() => process.exit(0), 5))`,
  ]
  for (const exitSource of exitSources) assert.deepEqual(await runScript(LOAD_SOURCE + exitSource), { stdout: '', stderr: '' })
})

/** Runs a script in which `load()` returns a model small enough to repeat a race hundreds of times. */
async function runRaceScript(t, source, env) {
  const prelude = `
    const assert = require('node:assert/strict'), { setTimeout: sleep, setImmediate: nextEventLoopTick } = require('node:timers/promises')
    const options = ${JSON.stringify({ model: writeModel(t, createDecoder()), n_batch: 4, ctx_shift: true })}
    const load = (overrides) => tramline.loadModel({ ...options, ...overrides })
    const unboundedRequest = { prompt: 'a'.repeat(40), ignore_eos: true }
    const assertModelUsable = async (llm) => assert.equal((await llm.completion({ prompt: 'a', choices: ['ok'] })).text, 'ok')
    const waitForTicks = async (tickCount) => { while (tickCount-- > 0) await nextEventLoopTick() };`
  assert.deepEqual(await runScript(`${prelude}${source}; console.log('done')`, env), { stdout: 'done\n', stderr: '' })
}

test('a release or an abort is safe at any point of loading, prefill or decode', (t) =>
  runRaceScript(t, `
    for (let iteration = 0; iteration < 200; iteration++) {
      const controller = new AbortController()
      const loading = load({ signal: controller.signal, n_parallel: 1 + (iteration % 3) })
      if (iteration % 4 === 0) await waitForTicks(iteration * 5).then(() => controller.abort())
      const llm = await loading.catch((error) => assert.equal(error.code, 'ERR_ABORTED'))
      if (!llm) continue
      const calls = [llm.completion(unboundedRequest), llm.stream(unboundedRequest).result, llm.embedding('abc'), llm.tokenize('abc'), llm.clearCache(), llm.bench(8, 8, 2, 1e6)]
      const settled = Promise.allSettled(calls)
      await waitForTicks(iteration * 3)
      await Promise.all([llm.release(), llm.release()])
      for (const { reason } of await settled) assert.ok(!reason || reason.code === 'ERR_ABORTED', reason)
    }`))

test('a model that is garbage-collected mid-request finishes it, and an unreferenced model is freed', (t) =>
  runRaceScript(t, `
    let collectedCount = 0
    const registry = new FinalizationRegistry(() => collectedCount++)
    const startRequest = async () => {
      const llm = await load()
      registry.register(llm)
      llm.stream({ ...unboundedRequest, n_predict: 5 })
      return [llm.completion({ ...unboundedRequest, n_predict: 12 }, () => gc())]
    }
    for (let iteration = 0; iteration < 15; iteration++) assert.equal((await (await startRequest())[0]).tokens_predicted, 12)
    while (collectedCount < 14) await sleep(1).then(() => gc())`))

test('a callback may throw, abort, release or start another request', (t) =>
  runRaceScript(t, `
    const llm = await load()
    for (let iteration = 0; iteration < 100; iteration++) {
      await assert.rejects(llm.completion(unboundedRequest, () => { throw iteration }), (thrown) => thrown === iteration)
      await assert.rejects(llm.completion(unboundedRequest, async () => { throw undefined }), (thrown) => thrown === undefined)
      const [controller, inner] = [new AbortController(), []]
      await llm.completion({ ...unboundedRequest, signal: controller.signal }, () => { inner.push(assertModelUsable(llm)); controller.abort() })
      await Promise.all(inner)
      // A callback that waits for a later request must not block that request.
      await llm.completion({ ...unboundedRequest, n_predict: 3 }, () => assertModelUsable(llm))
    }
    await llm.completion(unboundedRequest, () => llm.release())`))

test('a stream may be read slowly, closed early or never read', (t) =>
  runRaceScript(t, `
    const llm = await load()
    const slow = llm.stream({ ...unboundedRequest, n_predict: 30 })
    let text = ''
    for await (const { token } of slow) text += await sleep(1, token)
    assert.equal(text, (await slow.result).text)
    for (let iteration = 0; iteration < 50; iteration++) {
      for await (const _ of llm.stream(unboundedRequest)) break
      await llm.stream(unboundedRequest)[Symbol.asyncIterator]().return()
    }
    llm.stream({ prompt: 7 })
    await assertModelUsable(llm)
    llm.stream(unboundedRequest)
    await llm.release()`))

test('a worker may be terminated at any point', (t) =>
  runRaceScript(t, `
    const { Worker } = require('node:worker_threads'), { once } = require('node:events')
    const body = \`require('node:worker_threads').parentPort.postMessage(0)
      require('tramline').loadModel(\${JSON.stringify(options)}).then((llm) => llm.completion(\${JSON.stringify(unboundedRequest)}, () => {}))\`
    const llm = await load()
    for (let iteration = 0; iteration < 40; iteration++) {
      const worker = new Worker(body, { eval: true })
      await once(worker, 'message')
      await sleep(iteration * 2)
      await worker.terminate()
    }
    await assertModelUsable(llm)`))

test('a thread pool of size 1 serves several models, fifty queued requests and the file system', (t) =>
  runRaceScript(t, `
    const models = await Promise.all([load(), load(), load()])
    const queued = models.flatMap((llm) => Array.from({ length: 50 }, () => llm.completion(unboundedRequest)))
    for (let iteration = 0; iteration < 5; iteration++) await require('node:fs/promises').readFile('package.json')
    await Promise.all(models.map((llm) => llm.release()))
    assert.ok((await Promise.all(queued)).every(({ interrupted }) => interrupted))`, { UV_THREADPOOL_SIZE: '1' }))

test('concurrent models each produce the correct output', async (t) => {
  const models = await Promise.all([1, 2, 3].map(() => loadTestModel(t)))
  const generateCount = (llm) => llm.completion({ prompt: 'one, two,', temperature: 0, n_predict: 8, speculative: false })
  assert.deepEqual((await Promise.all(models.map(generateCount))).map(({ text }) => text), Array(3).fill(' three, four, five, six,'))
})

test('an idle model has no running thread', { skip: process.platform !== 'linux' }, (t) =>
  runRaceScript(t, `
    const { readdirSync, readFileSync } = require('node:fs')
    const llm = await load()
    await Promise.all([assertModelUsable(llm), llm.embedding('a')])
    const getRunningThreads = () => readdirSync('/proc/self/task').filter((id) => / R /.test(readFileSync(\`/proc/self/task/\${id}/stat\`, 'utf8')))
    // The count includes this thread. The script times out if another never sleeps.
    while (getRunningThreads().length > 1) await sleep(5)`))

for (const model of ['dense', 'hybrid'])
  test(`in a short soak on a ${model} model, every finished answer equals its solo answer`, () =>
    runScript(`require('node:child_process').execFileSync(process.execPath, ['bench/soak.mjs', '--model', '${model}', '--requests', '400', '--cycles', '4'])`))

test('a schema that is compiling delays no other request, abort, release or exit', (t) =>
  runRaceScript(t, `
    const slowRequest = ${JSON.stringify({ prompt: 'a', json_schema: SLOW_SCHEMA })}
    const [llm, controller] = [await load({ n_parallel: 2 }), new AbortController()]
    const aborted = llm.completion({ ...slowRequest, signal: controller.signal })
    await assertModelUsable(llm)
    controller.abort()
    const released = llm.completion(slowRequest)
    await assertModelUsable(llm)
    await llm.release()
    assert.deepEqual([(await aborted).finish_reason, (await released).finish_reason], ['abort', 'abort'])
    const exiting = await load({ n_parallel: 2 })
    exiting.completion(slowRequest).finally(() => console.log('settled'))
    await assertModelUsable(exiting)
    setImmediate(() => process.exit(0))`))

test('the memory for a long queue with a status subscriber is linear', (t) =>
  runRaceScript(t, `
    const { parallel } = await load()
    await parallel.enable({ n_parallel: 2 })
    let maxQueueLength = 0
    parallel.subscribeToStatus(({ queued_requests }) => (maxQueueLength = Math.max(maxQueueLength, queued_requests)))
    const calls = await Promise.all(Array.from({ length: 6000 }, () => parallel.completion({ prompt: 'a', n_predict: 1 })))
    await Promise.all(calls.map(({ promise }) => promise))
    assert.ok(maxQueueLength > 5900, String(maxQueueLength))`, { NODE_OPTIONS: '--max-old-space-size=128' }))
