// One app, written for llama.node, run against that package and against this one.
import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import { addNativeLogListener, toggleNativeLog } from 'tramline'
import { createChatRequest, createTemporaryDirectory, getModelPath, loadTestModel, ROOT } from './support/model.mjs'

const LLAMA_NODE_VERSION = '1.7.15'

/** Not a development dependency, which would also install its GPU builds. */
function installLlamaNode() {
  const prefix = join(ROOT, 'node_modules/.cache', `llama.node-${LLAMA_NODE_VERSION}`)
  const packages = ['@fugood/llama.node', `@fugood/node-llama-${process.platform}-${process.arch}`]
  if (!packages.every((name) => existsSync(join(prefix, 'node_modules', name)))) {
    mkdirSync(prefix, { recursive: true })
    const flags = ['--prefix', prefix, '--ignore-scripts', '--omit=optional', '--no-package-lock']
    execFileSync('npm', ['install', ...flags, ...packages.map((name) => `${name}@${LLAMA_NODE_VERSION}`)], { shell: process.platform === 'win32' })
  }
  return join(prefix, 'node_modules', packages[0])
}

/** Every key of `expected` is in `actual`, with a value of the same type. */
function assertContainsStructure(actual, expected, path) {
  assert.equal(Object.prototype.toString.call(actual), Object.prototype.toString.call(expected), path)
  if (typeof expected !== 'object' || expected === null) return
  for (const key of Array.isArray(expected) ? Object.keys(expected).slice(0, 1) : Object.keys(expected)) assertContainsStructure(actual[key], expected[key], `${path}.${key}`)
}

test('an app for llama.node gets results of the same shape, and the same short answers', async (t) => {
  const [model, directory] = [await getModelPath(), createTemporaryDirectory(t)]
  const [expected, actual] = [installLlamaNode(), ROOT].map((library) => {
    const app = [join(ROOT, '__test__/support/llama-node-app.cjs'), library, model, directory]
    return JSON.parse(execFileSync(process.execPath, app, { encoding: 'utf8', stdio: ['ignore', 'pipe', 'ignore'] }).trim().split('\n').at(-1))
  })
  assertContainsStructure(actual.shapes, expected.shapes, 'shapes')
  assert.deepEqual(actual.values, expected.values)
})

test('tuning hints are accepted, and an unsupported feature is rejected by name', async (t) => {
  const llm = await loadTestModel(t, { state_cache_budget_mb: 1, kv_unified: false, speculative: { type: 'mtp', n_max: 3 }, flash_attn: true, cpu_mask: '0x1' })
  assert.equal((await llm.completion({ prompt: 'a', choices: ['abc abc abc'], speculative: 'none', spec_draft_n_max: 2 })).draft_tokens, 0)
  await assert.rejects(llm.completion({ ...createChatRequest('a'), media_paths: ['cat.png'] }), { code: 'ERR_UNSUPPORTED', message: /media_paths/ })
  await assert.rejects(llm.completion({ ...createChatRequest('a'), guide_tokens: [1] }), { code: 'ERR_INVALID_OPTION', message: /guide_tokens/ })
  assert.throws(() => llm.initVocoder({ path: 'a' }), { code: 'ERR_UNSUPPORTED', message: /initVocoder/ })
})

test('the load options take effect', async (t) => {
  const getTopProbability = async (options) => {
    const llm = await loadTestModel(t, { n_ctx: 256, ...options })
    return (await llm.completion({ ...createChatRequest('Name a colour.'), n_predict: 1, n_probs: 1 })).completion_probabilities[0].probs[0].prob
  }
  const baseline = await getTopProbability({ use_mlock: true, devices: ['CPU'], n_cpu_moe: 2 })
  for (const options of [{ cache_type_k: 'q8_0', cache_type_v: 'q8_0' }, { flash_attn_type: 'off' }, { rope_freq_base: 5000 }, { rope_freq_scale: 0.5 }])
    assert.notEqual(await getTopProbability(options), baseline, Object.keys(options).join())

  const vocabOnlyModel = await loadTestModel(t, { vocab_only: true })
  assert.match(vocabOnlyModel.getFormattedChat(createChatRequest('Hi').messages).prompt, /user\nHi/)
  await assert.rejects(vocabOnlyModel.completion(createChatRequest('Hi')), { code: 'ERR_MODEL_UNSUPPORTED', message: /vocab_only/ })
})

test('the native log is silent until it is enabled', async (t) => {
  const lines = []
  t.after(addNativeLogListener((level, text) => lines.push(`${level} ${text}`)).remove)
  await loadTestModel(t, { vocab_only: true })
  assert.deepEqual(lines, [])
  await toggleNativeLog(true)
  await loadTestModel(t, { vocab_only: true })
  await toggleNativeLog(false)
  assert.ok(lines.some((line) => /^info .*general\.architecture/.test(line)))
})
