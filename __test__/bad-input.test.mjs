// For any JavaScript argument, a call returns a result or throws an error with a code, and the model remains usable.
import assert from 'node:assert/strict'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { test } from 'node:test'
import * as tramline from 'tramline'
import { createChatRequest, createTemporaryDirectory, loadTestModel, ROOT, runScript, useSharedModel } from './support/model.mjs'
import { createDecoder, createEncoder, writeModel } from './support/tiny.mjs'

const shared = useSharedModel()
const { compileGrammar, loadModel, TramlineError } = tramline

const circular = {}
circular.self = circular
const deeplyNested = Array.from({ length: 20_000 }).reduce((inner) => [inner], [])
const EDGE_CASE_VALUES = [
  null, true, false, NaN, -1, 0, 0.5, 1e9, 2 ** 53, 1e300, -Infinity, 1n, '', 'x', '\0', '\ud83e', Symbol('s'), () => {}, [], [null], [[-1, 1e300]],
  ['\0'], {}, { type: 'x' }, Object.create(null), new Map(), new Uint8Array(1), circular, deeplyNested,
]

/** The keys of the interfaces and generated wire types with these names. */
function getOptionNames(...names) {
  const source = ['constraint', 'types/chat', 'types/completion', 'types/load', 'wire'].map((file) => readFileSync(join(ROOT, `lib/${file}.ts`), 'utf8')).join('')
  const declarations = source.replaceAll(/\/\*[^]*?\*\//g, '').split(/^export /m).filter((text) => names.includes(text.split(/\W/)[1]))
  return [...new Set(declarations.flatMap((text) => Array.from(text.matchAll(/\b(\w+)\??: /g), ([, key]) => key)))]
}

async function assertResultOrErrorCode(call, label) {
  try {
    return await call()
  } catch (error) {
    assert.ok(error instanceof TramlineError && /^ERR_(?!INTERNAL)/.test(error.code), `${label}: ${error?.stack}`)
  }
}

const assertModelUsable = async (llm) => assert.equal((await llm.completion({ prompt: 'a', choices: ['ok'] })).text, 'ok')

test('every completion option handles arbitrary values', async (t) => {
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()) })
  process.chdir(createTemporaryDirectory(t))
  t.after(() => process.chdir(ROOT))
  const keys = getOptionNames('CompletionOptions', 'ConstraintOptions', 'SamplingOptions', 'ChatOptions', 'StateFiles', 'CompletionRequest')
  assert.ok(keys.length > 70)
  for (const key of keys)
    for (const [index, value] of EDGE_CASE_VALUES.entries()) {
      const options = { ...createChatRequest('a'), n_predict: 3, temperature: 1, dry_multiplier: 1, [key]: value }
      await assertResultOrErrorCode(() => llm.completion(options, () => {}), `${key} ${index}`)
    }
  await assertModelUsable(llm)
})

test('every load option handles arbitrary values', async (t) => {
  const model = writeModel(t, createDecoder())
  const keys = getOptionNames('LoadOptions')
  assert.ok(keys.length > 25)
  for (const key of keys)
    for (const [index, value] of EDGE_CASE_VALUES.entries()) {
      const llm = await assertResultOrErrorCode(() => loadModel({ model, [key]: value }), `${key} ${index}`)
      await assertResultOrErrorCode(() => llm?.completion({ ...createChatRequest('a'), n_predict: 2 }), `${key} ${index}`)
      await llm?.release()
    }
})

test('every function handles arbitrary arguments', async (t) => {
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()) })
  process.chdir(createTemporaryDirectory(t))
  t.after(() => process.chdir(ROOT))
  const grammar = await compileGrammar({ regex: 'a+' })
  const targets = [tramline, llm, llm.parallel, grammar, grammar.matcher(llm.vocabulary), llm.vocabulary, tramline.createSampler()]
  for (const target of targets) {
    const names = Object.getOwnPropertyNames(target === tramline ? target : Object.getPrototypeOf(target))
    for (const name of names.filter((key) => /^[a-z]/.test(key) && typeof target[key] === 'function' && !/^(constructor|release)$/.test(key)))
      for (const [index, value] of [undefined, ...EDGE_CASE_VALUES].entries())
        for (const args of [[value], ['a', value], ['a', ['b'], value], [value, value, 1, 1]]) {
          const result = await assertResultOrErrorCode(() => target[name](...args), `${name} ${index}`)
          await assertResultOrErrorCode(() => result?.result ?? result?.promise ?? result?.remove?.(), `${name} ${index}`)
        }
  }
  await tramline.toggleNativeLog(false)
  await assertModelUsable(llm)
})

test('NUL is ordinary text, and invalid token ids are rejected', async () => {
  const { llm } = shared
  assert.equal(await llm.detokenize((await llm.tokenize('a\0b')).tokens), 'a\0b')
  assert.equal((await llm.completion({ ...createChatRequest('a\0b'), choices: ['x\0y'] })).text, 'x\0y')
  await assert.rejects(llm.detokenize([49_152]), { code: 'ERR_INVALID_TOKEN', message: /49152.*49151/ })
})

test('a million identical characters are rejected by each tokenizer type, and a long run below the limit is tokenized', async (t) => {
  for (const llm of [shared.llm, await loadTestModel(t, { model: writeModel(t, createDecoder()) }), await loadTestModel(t, { model: writeModel(t, createEncoder()), embedding: true })])
    for (const character of ['a', ' ', '7', '語']) {
      await assert.rejects(llm.tokenize(character.repeat(1e6)), { code: 'ERR_TOKENIZER', message: /unbroken run/ })
      await llm.tokenize(character.repeat(30_000))
    }
  await assert.rejects(shared.llm.completion({ prompt: 'a '.repeat(5e6) }), { code: 'ERR_TOKENIZER', message: /the limit is/ })
})

test('a context too large for memory is rejected', async (t) => {
  const huge = createDecoder()
  const widths = { 'llama.attention.key_length': 2 ** 16, 'llama.attention.value_length': 2 ** 16, 'llama.rope.dimension_count': 2 ** 16 }
  Object.assign(huge.metadata, { 'llama.context_length': 2 ** 24, ...widths })
  for (const name of ['q', 'k', 'v']) huge.shapes[`blk.0.attn_${name}.weight`] = [32, 2 ** 17]
  huge.shapes['blk.0.attn_output.weight'] = [2 ** 17, 32]
  await assert.rejects(loadModel({ model: writeModel(t, huge), n_ctx: 0 }), { code: 'ERR_CONTEXT_CREATION', message: /MiB of memory.*smaller n_ctx/ })
})

test('a model with invalid metadata or tensors is rejected or runs', async (t) => {
  const variants = [createDecoder, createEncoder].flatMap((createModel) => {
    const writeVariant = (section, key, value) => {
      const model = createModel()
      model[section][key] = value
      if (value === undefined) delete model[section][key]
      return [`${key} = ${JSON.stringify(value)?.slice(0, 40)}`, writeModel(t, model)]
    }
    const getReplacementValues = (original) =>
      Array.isArray(original) ? [original.slice(0, 9), original.map(() => original[0])] : typeof original === 'string' ? ['gpt2', 'mamba', 'none', 't5'] : [0, 1, 3, 1000, 2 ** 32 - 1]
    return [
      ...Object.entries(createModel().metadata).flatMap(([key, original]) => [undefined, 'x', ...getReplacementValues(original)].map((value) => writeVariant('metadata', key, value))),
      ...Object.keys(createModel().shapes).flatMap((name) => [undefined, [3]].map((shape) => writeVariant('shapes', name, shape))),
    ]
  })
  const listPath = join(createTemporaryDirectory(t), 'list.json')
  writeFileSync(listPath, JSON.stringify(variants))
  const script = `
    for (const [change, model] of require(${JSON.stringify(listPath)})) {
      require('node:fs').writeSync(1, change + '\\n')
      const assertErrorCode = (error) => require('node:assert').match(error.code, /^ERR_(?!INTERNAL)/, error)
      const llm = await tramline.loadModel({ model, embedding: true, n_ctx: 256 }).catch(assertErrorCode)
      for (const call of llm ? [llm.completion({ prompt: 'a b é', n_predict: 3, regex: '[a-z]+' }), llm.embedding('a b é')].map((call) => call.catch(assertErrorCode)) : []) await call
      await llm?.release()
    }`
  await runScript(script).catch(({ stdout, stderr, signal }) => assert.fail(`${signal} after ${stdout.trim().split('\n').at(-1)}: ${stderr}`))
})

test('a BOM, CRLF, tabs or a missing final newline do not change a grammar or schema', async () => {
  const sources = {
    grammar: 'root ::= "[" item "]" # a list\nitem ::= [0-9]\n',
    ebnf: 'List = "[" item "]" . // a list\nitem = "0" … "9" .\n',
    lark: 'start: "[" ITEM "]" // a list\nITEM: /[0-9]/\n',
    json_schema: '{\n "type": "array", "minItems": 1, "maxItems": 1, // one digit\n "items": { "enum": [7] } /* "or //" */\n}\n',
  }
  const transforms = [(text) => text, (text) => `\ufeff${text}`, (text) => text.replaceAll('\n', '\r\n'), (text) => text.replaceAll(' ', '\t'), (text) => text.trim()]
  for (const [kind, source] of Object.entries(sources))
    for (const transform of [...transforms, (text) => transforms.reduce((changed, next) => next(changed), text)]) {
      const grammar = await compileGrammar({ [kind]: transform(source) })
      assert.deepEqual(['[7]', '[77]'].map((text) => grammar.accepts(text)), [true, false], kind)
    }
})

test('the queue has a limit, and exceeding it does not affect queued requests', async (t) => {
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()) })
  const results = await Promise.allSettled(Array.from({ length: 10_001 }, () => llm.clearCache()))
  assert.deepEqual(results.flatMap(({ reason }) => reason?.code ?? []), ['ERR_QUEUE_FULL'])
})

test('no library is loaded from the working directory', async (t) => {
  const directory = createTemporaryDirectory(t)
  for (const name of ['libggml-cpu.so', 'libggml-cuda.so', 'libggml-cpu-x64.so', 'tramline.node']) writeFileSync(join(directory, name), 'not a library')
  const { stdout, stderr } = await runScript(`
    process.chdir(${JSON.stringify(directory)})
    await tramline.toggleNativeLog(true)
    tramline.addNativeLogListener((_, text) => /load_backend|\\.so/.test(text) && console.log(text))
    await tramline.loadModel({ model: ${JSON.stringify(writeModel(t, createDecoder()))} })`, { LD_DEBUG: 'files', GGML_BACKEND_PATH: join(directory, 'libggml-cpu.so') })
  assert.deepEqual([stdout, /libggml/.test(stderr)], ['', false])
})
