import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'
import { pathToFileURL } from 'node:url'
import { createChatRequest, createTemporaryDirectory, loadTestModel, MODEL, runScript, useSharedModel } from './support/model.mjs'
import { createChatModel, createDecoder, createLoraAdapter, writeModel } from './support/tiny.mjs'

const shared = useSharedModel()
const STORY_REQUEST = { ...createChatRequest('Tell me about the lighthouse keeper of the northern island.'), n_predict: 12 }

test('session-restore-changes-output', async (t) => {
  const path = join(createTemporaryDirectory(t), 'session')
  const first = await shared.llm.completion(STORY_REQUEST)
  await shared.llm.saveSession(pathToFileURL(path))
  const { stdout } = await runScript(`
    const llm = await tramline.loadModel({ model: '${MODEL}', n_ctx: 512 })
    await llm.loadSession(${JSON.stringify(path)})
    console.log(JSON.stringify(await llm.completion(${JSON.stringify(STORY_REQUEST)})))`)
  const second = JSON.parse(stdout)
  assert.deepEqual([second.text, second.tokens_cached], [first.text, first.tokens_evaluated - 1])
})

test("a corrupt session, or another model's, is rejected and the context is unchanged", async (t) => {
  const path = join(createTemporaryDirectory(t), 'session')
  const { text, tokens_evaluated } = await shared.llm.completion(STORY_REQUEST)
  await shared.llm.saveSession(path)
  await assert.rejects((await loadTestModel(t, { model: writeModel(t, createDecoder()) })).loadSession(path), { code: 'ERR_SESSION_INVALID', message: /another model/ })
  writeFileSync(path, readFileSync(path).subarray(0, -1))
  await assert.rejects(shared.llm.loadSession(path), { code: 'ERR_SESSION_INVALID', message: /damaged/ })
  await assert.rejects(shared.llm.loadNgramCache(path), { code: 'ERR_NGRAM_CACHE_INVALID' })
  const repeated = await shared.llm.completion(STORY_REQUEST)
  assert.deepEqual([repeated.text, repeated.tokens_cached], [text, tokens_evaluated - 1])
})

test('a failed save preserves the existing file and leaves no temporary file', { skip: process.platform === 'win32' }, async (t) => {
  const directory = createTemporaryDirectory(t)
  const path = join(directory, 'session')
  writeFileSync(path, 'old')
  mkdirSync(join(directory, 'directory'))
  await shared.llm.completion(STORY_REQUEST)
  await assert.rejects(shared.llm.saveSession(join(directory, 'directory')), { code: 'ERR_SESSION_IO' })
  // A file size limit causes a partial write, as a full disk does.
  const script = `
    process.on('SIGXFSZ', () => {})
    const llm = await tramline.loadModel({ model: '${MODEL}', n_ctx: 512 })
    await llm.completion(${JSON.stringify(STORY_REQUEST)})
    await llm.saveSession(${JSON.stringify(path)}).catch((error) => console.log(error.code))`
  const { stdout } = await runScript(script, {}, 'ulimit -f 100')
  assert.deepEqual([stdout, readFileSync(path, 'utf8'), readdirSync(directory)], ['ERR_SESSION_IO\n', 'old', ['directory', 'session']])
})

test("saveSession never writes another caller's conversation", async (t) => {
  const [directory, llm] = [createTemporaryDirectory(t), await loadTestModel(t, { model: writeModel(t, createChatModel(false)) })]
  const createRequest = (name) => ({ ...createChatRequest(`I am ${name}.`), n_predict: 4 })
  const handleRequest = async (name) => {
    await llm.completion(createRequest(name))
    await llm.saveSession(join(directory, name))
  }
  const errors = (await Promise.allSettled(['first', 'second'].map(handleRequest))).map(({ reason }) => reason)
  for (const error of errors) assert.deepEqual([error.code, /save_state_path/.test(error.message)], ['ERR_SESSION_AMBIGUOUS', true])
  assert.deepEqual(readdirSync(directory), [])

  await Promise.all(['first', 'second'].map((name) => llm.completion({ ...createRequest(name), save_state_path: join(directory, name) })))
  for (const name of ['first', 'second']) {
    await llm.clearCache()
    await llm.loadSession(join(directory, name))
    const { tokens_cached, tokens_evaluated } = await llm.completion(createRequest(name))
    assert.equal(tokens_cached, tokens_evaluated - 1)
  }

  await llm.completion({ ...createRequest('third'), signal: AbortSignal.abort() })
  await assert.rejects(llm.saveSession(join(directory, 'third')), { code: /^ERR_SESSION_(AMBIGUOUS|EMPTY)$/ })
  assert.ok(!existsSync(join(directory, 'third')))
})

test('saveSession is refused after a slow listener or reader, during which another completion ran', async (t) => {
  const [path, llm] = [join(createTemporaryDirectory(t), 'session'), await loadTestModel(t, { model: writeModel(t, createChatModel(false)) })]
  const request = { prompt: 'first', choices: ['a'] }
  const runOtherCompletion = async () => {
    // This waits until the first completion has left the queue.
    await llm.clearCache()
    await llm.completion({ ...request, prompt: 'second' })
  }
  await llm.completion(request, runOtherCompletion)
  await assert.rejects(llm.saveSession(path), { code: 'ERR_SESSION_AMBIGUOUS' })
  for await (const _ of llm.stream(request)) await runOtherCompletion()
  await assert.rejects(llm.saveSession(path), { code: 'ERR_SESSION_AMBIGUOUS' })
  for await (const _ of llm.stream(request)) await sleep(0)
  await llm.saveSession(path)
})

test('one caller can save after stopping a completion, also during a context shift', async (t) => {
  const path = join(createTemporaryDirectory(t), 'session')
  const llm = await loadTestModel(t, { model: writeModel(t, createChatModel(true)), n_ctx: 48, n_batch: 2, ctx_shift: true })
  await llm.completion({ prompt: 'a', n_predict: 1 })
  for (let stopIndex = 38; stopIndex < 48; stopIndex++) {
    let [chunkCount, result] = [0]
    await new Promise((resolve) => (result = llm.completion({ prompt: 'abc', regex: 'a{5000}', speculative: false }, () => ++chunkCount === stopIndex && resolve())))
    await sleep(0)
    llm.stopCompletion()
    await Promise.all([llm.saveSession(path), result])
  }
})

test('saveSession keeps the existing file when the state is gone', async (t) => {
  const [path, llm] = [join(createTemporaryDirectory(t), 'session'), await loadTestModel(t, { model: writeModel(t, createChatModel(false)) })]
  writeFileSync(path, 'old')
  for (const discardState of [() => llm.removeLoraAdapters(), () => llm.bench(4, 4, 1, 1), () => llm.clearCache()]) {
    await llm.completion(STORY_REQUEST)
    await discardState()
    await assert.rejects(llm.saveSession(path), { code: 'ERR_SESSION_EMPTY' })
  }
  assert.equal(readFileSync(path, 'utf8'), 'old')
})

test('a FIFO is rejected as a session file', { skip: process.platform === 'win32' }, async (t) => {
  const path = join(createTemporaryDirectory(t), 'fifo')
  execFileSync('mkfifo', [path])
  await assert.rejects(shared.llm.loadSession(path), { code: 'ERR_SESSION_IO' })
})

test('a hybrid model reuses earlier turns and a restored session', async (t) => {
  const [path, llm] = [join(createTemporaryDirectory(t), 'session'), await loadTestModel(t, { model: writeModel(t, createChatModel(true)) })]
  const messages = [{ role: 'system', content: 'answer every question '.repeat(5) }]
  const request = { messages, temperature: 0, regex: '[a-z]{8}', n_probs: 3 }
  let [previousLength, result] = [0]
  for (let turn = 0; turn < 10; turn++) {
    messages.push(...(result ? [{ role: 'assistant', content: result.text }] : []), { role: 'user', content: `question ${turn}` })
    result = await llm.completion(request)
    // The generation prompt may be evaluated again.
    assert.ok(result.tokens_cached >= previousLength - 16, `turn ${turn}: ${result.tokens_cached} of ${previousLength}`)
    previousLength = result.tokens_evaluated
  }
  await llm.saveSession(path)
  await llm.clearCache()
  assert.deepEqual((await llm.completion({ ...request, speculative: false })).completion_probabilities, result.completion_probabilities)
  await llm.clearCache()
  await llm.loadSession(path)
  const restored = await llm.completion(request)
  assert.ok(restored.tokens_cached >= previousLength - 16)
  assert.deepEqual(restored.completion_probabilities, result.completion_probabilities)
})

test('a context shift happens only with ctx_shift', async (t) => {
  const request = { prompt: 'Once upon a time', ignore_eos: true, n_predict: 100, seed: 1 }
  const [baseline, shifting] = await Promise.all([false, true].map(async (ctx_shift) => (await loadTestModel(t, { n_ctx: 64, ctx_shift })).completion(request)))
  assert.deepEqual([baseline.finish_reason, baseline.truncated, baseline.tokens_predicted], ['context_full', false, 60])
  assert.deepEqual([shifting.finish_reason, shifting.truncated, shifting.tokens_predicted], ['length', true, 100])
  assert.ok(shifting.text.startsWith(baseline.text))
})

test('adapters apply in call order, and an invalid adapter changes nothing', async (t) => {
  const { llm } = shared
  const [path, generateText] = [writeModel(t, createLoraAdapter(576), 1), async (model = llm) => (await model.completion(STORY_REQUEST)).text]
  const baseline = await generateText()
  llm.applyLoraAdapters([{ path, scaled: 2 }])
  assert.deepEqual(llm.getLoadedLoraAdapters(), [{ path, scaled: 2 }])
  const adapted = await generateText()
  assert.notEqual(adapted, baseline)
  assert.equal(await generateText(await loadTestModel(t, { lora: path, lora_scaled: 2 })), adapted)

  const truncatedPath = join(createTemporaryDirectory(t), 'truncated.gguf')
  writeFileSync(truncatedPath, readFileSync(path).subarray(0, -100))
  for (const [invalidPath, message] of [[truncatedPath, /corrupt/], [writeModel(t, createLoraAdapter(32)), /shape/], [writeModel(t, createDecoder()), /adapter/], [`${path}.no`, /No such file/]])
    await assert.rejects(llm.applyLoraAdapters([{ path }, { path: invalidPath }]), { code: 'ERR_ADAPTER', message })
  assert.deepEqual([await generateText(), llm.getLoadedLoraAdapters()], [adapted, [{ path, scaled: 2 }]])

  llm.removeLoraAdapters()
  assert.deepEqual([await generateText(), llm.getLoadedLoraAdapters()], [baseline, []])
})
