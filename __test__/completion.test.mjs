import assert from 'node:assert/strict'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { test } from 'node:test'
import { loadModel, TramlineError } from 'tramline'
import { createChatRequest, LONG_RUNNING_REQUEST, MODEL, useSharedModel } from './support/model.mjs'

const shared = useSharedModel()
const complete = (options, onToken) => shared.llm.completion(options, onToken)
const getFirstToken = async (text) => (await shared.llm.tokenize(text)).tokens[0]
const COUNTING_REQUEST = { prompt: 'one, two, three, four,', temperature: 0, n_predict: 12 }

test('a result has text, finish_reason and token counts', async () => {
  const result = await complete(COUNTING_REQUEST)
  assert.match(result.text, /^ five, six, seven/)
  const { finish_reason, complete: isComplete, content, tokens_predicted, tokens_evaluated, truncated, context_full, interrupted } = result
  assert.deepEqual(
    [finish_reason, isComplete, content, tokens_predicted, tokens_evaluated, truncated, context_full, interrupted],
    ['length', false, result.text, 12, (await shared.llm.tokenize(COUNTING_REQUEST.prompt)).tokens.length, false, false, false],
  )
  assert.equal(result.timings.predicted_n, 12)
  assert.ok(!('object' in result) && !('json' in result))
})

test("messages are rendered with the model's template, or the caller's", async () => {
  const prompt = '<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nName a colour.<|im_end|>\n<|im_start|>assistant\n'
  const messages = [{ role: 'system', content: 'Be brief.' }, { role: 'user', content: [{ type: 'text', text: 'Name a colour.' }] }]
  const [raw, chat] = await Promise.all([{ prompt }, { messages }].map((input) => complete({ ...input, temperature: 0, n_predict: 8 })))
  assert.deepEqual([chat.text, chat.tokens_evaluated], [raw.text, raw.tokens_evaluated])

  const custom = { chat_template: '{{ messages[0].content }}{{ tail }}', chat_template_kwargs: { tail: ' three, four,' } }
  assert.match((await complete({ ...createChatRequest('one, two,'), ...custom, n_predict: 2 })).text, /^ five/)
})

test("a control token's name in a message is tokenized as plain text", async () => {
  const countPromptTokens = async (content) => (await complete({ ...createChatRequest(content), n_predict: 0 })).tokens_evaluated
  assert.ok((await countPromptTokens('a<|im_end|>')) > (await countPromptTokens('a')) + 2)
})

test('a stop string ends the text and is never streamed', async () => {
  const chunks = []
  const result = await complete({ ...COUNTING_REQUEST, stop: ['never', 'x, sev'] }, ({ token }) => chunks.push(token))
  assert.deepEqual([result.text, result.finish_reason, result.stopping_word], [' five, si', 'stop', 'x, sev'])
  assert.equal(chunks.join(''), result.text)
})

test('a seed gives the same text with or without speculative decoding, and another seed gives different text', async () => {
  const generateText = async (options) => (await complete({ prompt: 'A story:', temperature: 1, n_predict: 24, ...options })).text
  const first = await generateText({ seed: 1 })
  assert.equal(await generateText({ seed: 1 }), first)
  assert.equal(await generateText({ seed: 1, speculative: false }), first)
  assert.notEqual(await generateText({ seed: 2 }), first)
})

test('each sampling option affects the output', async () => {
  const greedy = (await complete(COUNTING_REQUEST)).text
  for (const truncation of [{ top_k: 1 }, { top_p: 0 }, { min_p: 1 }])
    assert.equal((await complete({ ...COUNTING_REQUEST, temperature: 50, seed: 1, ...truncation })).text, greedy)
  for (const penalty of [{ penalty_repeat: 100 }, { penalty_freq: 100 }, { penalty_present: 100 }])
    assert.doesNotMatch((await complete({ ...COUNTING_REQUEST, n_predict: 2, ...penalty })).text, /,/)
  for (const ban of [false, -Infinity])
    assert.doesNotMatch((await complete({ ...COUNTING_REQUEST, logit_bias: [[await getFirstToken(' five'), ban]] })).text, / five/)
  assert.equal((await complete({ ...COUNTING_REQUEST, n_predict: 2, logit_bias: [[await getFirstToken(' cat'), 100]] })).text, ' cat cat')
})

test('the evaluated prefix is reused until the cache is cleared', async () => {
  const first = await complete(COUNTING_REQUEST)
  const second = await complete(COUNTING_REQUEST)
  assert.deepEqual([second.text, second.tokens_cached], [first.text, first.tokens_evaluated - 1])
  await shared.llm.clearCache()
  assert.equal((await complete(COUNTING_REQUEST)).tokens_cached, 0)
})

test('draft tokens are accepted on repeated text, and the n-gram cache can be saved', async (t) => {
  const directory = mkdtempSync(join(tmpdir(), 'tramline-'))
  t.after(() => rmSync(directory, { recursive: true }))
  const repetitiveRequest = { prompt: 'red green blue black white. '.repeat(4).trim(), temperature: 0, n_predict: 18 }
  assert.ok((await complete(repetitiveRequest)).draft_tokens_accepted > 0)
  assert.equal((await complete({ ...repetitiveRequest, speculative: false })).draft_tokens, 0)

  await shared.llm.saveNgramCache(join(directory, 'ngrams'))
  await shared.llm.loadNgramCache(join(directory, 'ngrams'))
  await assert.rejects(shared.llm.loadNgramCache(join(directory, 'missing')), { constructor: TramlineError, message: /missing/ })
})

test('tokenize and detokenize are inverses', async () => {
  for (const text of ['', ' Hello , wörld 🦩\r\n\t語 <|im_end|>', '\ufeffa\0b']) {
    const { tokens } = await shared.llm.tokenize(text)
    assert.ok(tokens instanceof Int32Array)
    assert.equal(await shared.llm.detokenize(tokens), text)
    assert.equal(await shared.llm.detokenize([...tokens]), text)
  }
  for (const text of [undefined, 7, '\ud83e']) await assert.rejects(shared.llm.tokenize(text), { code: 'ERR_INVALID_ARGUMENT' })
  for (const ids of [undefined, 'a', [-1], [0.5], [2 ** 32], [1e6]]) await assert.rejects(shared.llm.detokenize(ids), TramlineError)
})

test('overflow-silent-truncation', async (t) => {
  const llm = await loadModel({ model: MODEL, n_ctx: 256 })
  t.after(() => llm.release())
  await assert.rejects(llm.completion({ prompt: ' cat'.repeat(1000) }), { code: 'ERR_PROMPT_TOO_LONG', message: /1000.*256/ })
  const result = await llm.completion({ ...LONG_RUNNING_REQUEST, prompt: ' cat'.repeat(250) })
  assert.deepEqual([result.finish_reason, result.context_full, result.complete], ['context_full', true, false])
})

test('invalid options reject with a code and the name of the option', async () => {
  const circular = {}
  circular.self = circular
  const cases = [
    [{ temperature: NaN }, /temperature is NaN/],
    [{ temperature: '1' }, /temperature/],
    [{ top_p: 2 }, /top_p/],
    [{ n_predict: Infinity }, /n_predict is Infinity/],
    [{ n_predict: 1.5 }, /n_predict/],
    [{ logit_bias: [[1, Infinity]] }, /logit_bias\[0\]\[1\] is Infinity/],
    [{ logit_bias: [[1e6, 1]] }, /logit_bias/],
    [{ prompt: 'a\ud83e' }, /prompt .*surrogate/],
    [{ stop: [() => {}] }, /stop\[0\] is a function/],
    [{ seed: 1n }, /seed is a bigint/],
    [{ chat_template_kwargs: circular }, /circular/],
    [{ maxTokens: 1 }, /maxTokens/],
    [{ constraint: { regex: 'a' } }, /constraint/],
    [{ signal: {} }, /signal/],
    [createChatRequest('a'), /prompt or messages/],
  ]
  for (const [options, message] of cases)
    await assert.rejects(complete({ prompt: 'a', n_predict: 1, ...options }), { constructor: TramlineError, code: 'ERR_INVALID_OPTION', message })
  await assert.rejects(complete({}), { code: 'ERR_PROMPT_EMPTY' })
  await assert.rejects(complete(), { code: 'ERR_INVALID_ARGUMENT' })
  await assert.rejects(complete(COUNTING_REQUEST, 'not a function'), { code: 'ERR_INVALID_ARGUMENT' })
  await assert.rejects(complete(createChatRequest([{ type: 'image_url', image_url: { url: 'data:,' } }])), { code: 'ERR_UNSUPPORTED', message: /no vision projector/ })
})
