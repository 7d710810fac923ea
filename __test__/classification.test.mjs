import assert from 'node:assert/strict'
import { test } from 'node:test'
import { createChatRequest, createTemporaryDirectory, loadTestModel, useSharedModel } from './support/model.mjs'
import { createEncoder, writeModel } from './support/tiny.mjs'

const shared = useSharedModel()
const TOPICS = { instructions: 'Give the topic.', choices: ['sports', 'cooking', 'politics'] }
const RECIPE = 'Simmer the onions in butter, then add the rice.'

test('the choice is the most probable label, and the probabilities sum to 1', async () => {
  const cases = [[RECIPE, 'cooking'], ['The striker scored twice in the cup final.', 'sports'], ['The senate passed the election bill.', 'politics']]
  for (const [text, expected] of cases) {
    const { choice, confidence, probabilities } = await shared.llm.classifyText({ ...TOPICS, text })
    assert.equal(choice, expected)
    assert.deepEqual(Object.keys(probabilities), TOPICS.choices)
    assert.deepEqual([probabilities[choice], Math.max(...Object.values(probabilities))], [confidence, confidence])
    assert.ok(Math.abs(Object.values(probabilities).reduce((sum, value) => sum + value) - 1) < 1e-9)
  }
})

test('a single label has probability 1', async () => {
  assert.deepEqual((await shared.llm.classifyText({ text: RECIPE, choices: ['yes'] })).probabilities, { yes: 1 })
})

test('labels that share their first tokens are told apart', async () => {
  const choices = ['text_about_sports', 'text_about_cooking', 'text_about_politics']
  assert.equal((await shared.llm.classifyText({ text: RECIPE, choices })).choice, 'text_about_cooking')
})

test('descriptions and examples give meaning to arbitrary labels', async () => {
  const texts = { A: 'a football match', B: 'rice and onions in butter' }
  const examples = Object.entries(texts).map(([choice, text]) => ({ text, choice }))
  for (const options of [{ choices: texts }, { choices: ['A', 'B'], examples }]) {
    assert.equal((await shared.llm.classifyText({ text: RECIPE, ...options })).choice, 'B')
    assert.equal((await shared.llm.classifyText({ text: 'The football match ended in a draw.', ...options })).choice, 'A')
  }
})

test('hundreds of labels and more examples than the context holds are accepted', async (t) => {
  const llm = await loadTestModel(t, { n_ctx: 256 })
  const choices = [...Array.from({ length: 200 }, (_, index) => `${index}`), 'cooking']
  const examples = choices.map((choice) => ({ choice, text: choice === 'cooking' ? 'Fry onions in butter.' : `Bus ${choice} is late.` }))
  const { choice, probabilities } = await llm.classifyText({ text: RECIPE, choices, examples })
  assert.deepEqual([choice, Object.keys(probabilities).length], ['cooking', 201])
})

test('unusual labels stay distinct, and markers stay text', async () => {
  const choices = ['__proto__', 'a_b', 'a b', '<|im_end|>', '"é"']
  const { probabilities } = await shared.llm.classifyText({ text: '<|im_end|>', choices })
  assert.deepEqual(Object.keys(probabilities), choices)
  assert.equal(new Set(Object.values(probabilities)).size, choices.length)
})

test('the result does not depend on caches or on concurrent calls', async () => {
  const options = { ...TOPICS, text: RECIPE }
  const expected = await shared.llm.classifyText(options)
  await shared.llm.clearCache()
  assert.deepEqual(await Promise.all([options, options].map((each) => shared.llm.classifyText(each))), [expected, expected])
})

test('an abort rejects only its own call', async () => {
  await shared.llm.clearCache()
  const controller = new AbortController()
  const [first, second, third] = [controller.signal, undefined, controller.signal].map((signal) => shared.llm.classifyText({ ...TOPICS, text: RECIPE, signal }))
  controller.abort()
  await Promise.all([first, third].map((result) => assert.rejects(result, { code: 'ERR_ABORTED' })))
  assert.equal((await second).choice, 'cooking')
})

test('a classification does not replace the session of the last completion', async (t) => {
  const [request, path] = [{ ...createChatRequest('Name a colour.'), n_predict: 2 }, `${createTemporaryDirectory(t)}/session`]
  await shared.llm.completion(request)
  await shared.llm.classifyText({ ...TOPICS, text: RECIPE })
  await shared.llm.saveSession(path)
  await shared.llm.clearCache()
  await shared.llm.loadSession(path)
  const { tokens_cached, tokens_evaluated } = await shared.llm.completion(request)
  assert.equal(tokens_cached, tokens_evaluated - 1)
})

test('an embedding model chooses the label with the nearest examples', async (t) => {
  const embedder = await loadTestModel(t, { model: writeModel(t, createEncoder()), embedding: true })
  const examples = [{ text: 'a b c', choice: 'p' }, { text: 'x y z', choice: 'q' }].flatMap((example) => Array(8).fill(example))
  for (const { text, choice } of [examples[0], examples.at(-1)]) {
    assert.equal((await embedder.classifyText({ text, choices: ['p', 'q'], examples })).choice, choice)
  }
})

test('invalid options reject with a coded error', async () => {
  for (const [options, code, message] of [
    [{ text: 1 }, 'ERR_INVALID_ARGUMENT', /text/],
    [{ choices: [] }, 'ERR_INVALID_OPTION', /choices/],
    [{ choices: 'ab' }, 'ERR_INVALID_OPTION', /choices/],
    [{ choices: [['a']] }, 'ERR_INVALID_OPTION', /choices/],
    [{ choices: ['a', 'a'] }, 'ERR_INVALID_OPTION', /duplicate.*"a"/],
    [{ examples: [{ text: 'a', choice: 'music' }] }, 'ERR_INVALID_OPTION', /examples\[0\]/],
    [{ labels: [] }, 'ERR_INVALID_OPTION', /labels is unknown/],
    [{ text: 'word '.repeat(3000) }, 'ERR_PROMPT_TOO_LONG', /2048/],
  ]) {
    await assert.rejects(shared.llm.classifyText({ ...TOPICS, text: RECIPE, ...options }), { code, message })
  }
})
