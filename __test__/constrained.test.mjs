import assert from 'node:assert/strict'
import { test } from 'node:test'
import { compileGrammar } from 'tramline'
import { z } from 'zod'
import { createChatRequest, useSharedModel } from './support/model.mjs'

const shared = useSharedModel()
const complete = (options) => shared.llm.completion({ ...createChatRequest('Ada is 36 years old. Give her name and age.'), ...options })
const createObjectSchema = (properties) => ({ type: 'object', properties, required: Object.keys(properties) })
const PERSON_SCHEMA = createObjectSchema({ name: { type: 'string', maxLength: 20 }, age: { type: 'integer', minimum: 1, maximum: 120 } })

async function createLogitBias(bias, ...texts) {
  const tokens = await Promise.all(texts.map(async (text) => (await shared.llm.tokenize(text)).tokens[0]))
  return tokens.map((token) => [token, bias])
}

test('every form of schema option yields the object', async () => {
  const person = z.object({ name: z.string().max(20), age: z.int().min(1).max(120) })
  const constraints = [
    { json_schema: PERSON_SCHEMA },
    { json_schema: JSON.stringify(PERSON_SCHEMA) },
    { json_schema: person },
    { response_format: { type: 'json_schema', json_schema: { name: 'person', strict: true, schema: PERSON_SCHEMA } } },
    { response_format: { type: 'json_object', schema: person } },
    { grammar: await compileGrammar({ json_schema: PERSON_SCHEMA }) },
  ]
  for (const constraint of constraints) {
    const { object, text, finish_reason, complete: isComplete } = await complete(constraint)
    assert.deepEqual([object, finish_reason, isComplete], [{ name: 'Ada', age: 36 }, 'stop', true])
    assert.deepEqual(JSON.parse(text), object)
  }
})

test('every non-JSON constraint is enforced, and returns no object', async () => {
  const cases = [
    [{ regex: '[0-9]{3}-[A-Z]{2}' }, /^[0-9]{3}-[A-Z]{2}$/],
    [{ choices: ['"x" | y', 'z*'] }, /^("x" \| y|z\*)$/],
    [{ lark: 'start: "age=" AGE\nAGE: /[0-9]{2}/' }, /^age=\d\d$/],
    [{ grammar: 'root ::= num "0"\nnum ::= [1-9]{1,2}' }, /^[1-9]{1,2}0$/],
    [{ ebnf: 'Other = "no" . Age = "1" … "9" [ "0" … "9" ] .', start_rule: 'Age' }, /^[1-9]\d?$/],
  ]
  for (const [constraint, pattern] of cases) {
    const result = await complete(constraint)
    assert.match(result.text, pattern)
    assert.ok(result.complete && !('object' in result))
  }
})

test("a Standard Schema's transforms and refinements are applied, also when compiled", async () => {
  const uppercased = z.enum(['ada']).transform((name) => name.toUpperCase())
  const alwaysInvalid = z.object({ name: z.enum(['ada']).refine(async () => false, 'is taken') })
  for (const wrap of [(options) => options, async (options) => ({ grammar: await compileGrammar(options) })]) {
    assert.equal((await complete(await wrap({ json_schema: uppercased }))).object, 'ADA')
    await assert.rejects(complete(await wrap({ json_schema: alwaysInvalid })), { code: 'ERR_CONSTRAINT_VIOLATED', message: /#\/name: is taken/, text: /ada/ })
  }
})

test('a constraint that cannot be enforced is an error', async () => {
  const cases = [
    { grammar: 'root ::= missing' },
    { regex: '(' },
    { regex: /a/ },
    { choices: [] },
    { json_schema: '{' },
    { json_schema: new Map() },
    { json_schema: { type: 'number', maximum: NaN } },
    { json_schema: { $ref: 'other.json' } },
    { json_schema: z.date() },
    { json_schema: createObjectSchema({ name: z.string() }) },
    { json_schema: { '~standard': { version: 1, vendor: 'old', validate: (value) => ({ value }) } } },
    { json_schema: PERSON_SCHEMA, regex: 'a' },
  ]
  for (const [index, constraint] of cases.entries())
    await assert.rejects(complete({ ...constraint, n_predict: 1 }), { code: /^ERR_CONSTRAINT/ }, `case ${index}`)
})

test('a malformed constraint has the same code in completion as in compileGrammar', async () => {
  for (const constraint of [{ grammar: {} }, { choices: [1] }, { response_format: { type: 'json_schema' } }, { response_format: { type: 'xml' } }])
    for (const call of [compileGrammar, complete]) await assert.rejects(call(constraint), { code: 'ERR_CONSTRAINT_INVALID' })
})

test('json-endless-whitespace', async () => {
  // The brace has the second-highest bias, so that the model does not open a string and fill it with spaces.
  const logit_bias = [...(await createLogitBias(100, ' ', '\n')), ...(await createLogitBias(50, '}'))]
  const { text, finish_reason, object } = await complete({ response_format: { type: 'json_object' }, json_layout: 'any', logit_bias })
  assert.deepEqual([finish_reason, object], ['stop', {}])
  assert.ok(text.endsWith('}') && text.length < 500, JSON.stringify(text))
})

test('a JSON answer is one line unless json_layout is any', async () => {
  const json_schema = { type: 'array', items: createObjectSchema({ ok: { type: 'boolean' } }), minItems: 2, maxItems: 2 }
  const logit_bias = await createLogitBias(100, '\n')
  const grammar = await compileGrammar({ json_schema })
  for (const constraint of [{ json_schema }, { grammar }]) {
    assert.doesNotMatch((await complete({ ...constraint, logit_bias })).text, /\n/)
    const { text } = await complete({ ...constraint, logit_bias, json_layout: 'any' })
    assert.ok(text.includes('\n') && grammar.accepts(text), text)
  }
  await assert.rejects(complete({ json_schema, json_layout: 'pretty' }), { code: 'ERR_INVALID_OPTION', message: /json_layout/ })
})

test('json-cut-short', async () => {
  const json_schema = createObjectSchema({ story: { type: 'string', minLength: 200 } })
  const truncated = await complete({ json_schema, n_predict: 6 })
  assert.deepEqual([truncated.finish_reason, truncated.complete, 'object' in truncated], ['length', false, false])
  assert.match(truncated.text, /^\s*\{/)

  const finished = await complete({ json_schema, n_predict: 1000, logit_bias: await createLogitBias(100, '<|im_end|>', '"') })
  assert.equal(finished.finish_reason, 'stop')
  assert.ok([...finished.object.story].length >= 200)
})

test("on_limit: 'close' produces valid output within n_predict", async () => {
  const json_schema = createObjectSchema({ story: { type: 'string' }, moral: { type: 'string' } })
  const result = await complete({ ...createChatRequest('Tell a long story.'), json_schema, n_predict: 20, on_limit: 'close' })
  assert.deepEqual([result.finish_reason, Object.keys(result.object)], ['length', ['story', 'moral']])
  assert.ok(result.tokens_predicted <= 20)
})

test('a stop string leaves constrained text incomplete', async () => {
  const result = await complete({ json_schema: PERSON_SCHEMA, stop: ['age'] })
  assert.deepEqual([result.finish_reason, result.complete, 'object' in result], ['stop', false, false])
})

test('key_order selects which keys keep their declared order', async () => {
  const json_schema = { ...createObjectSchema({ first: {}, second: {}, note: {} }), required: ['first', 'second'] }
  const texts = ['{"first":1,"second":2,"note":3}', '{"note":3,"first":1,"second":2}', '{"second":2,"first":1}']
  for (const [key_order, acceptedCount] of [['declared', 1], [undefined, 2], ['required', 2], ['any', 3]]) {
    const grammar = await compileGrammar({ json_schema, key_order })
    assert.deepEqual(texts.filter((text) => grammar.accepts(text)), texts.slice(0, acceptedCount))
  }
  await assert.rejects(complete({ json_schema, key_order: 'sorted' }), { code: 'ERR_CONSTRAINT_INVALID', message: /key_order/ })
})

test('an optional key that comes first does not rule out the earlier ones', async () => {
  const json_schema = z.object({ email: z.string(), phone: z.string(), name: z.string() }).partial()
  const request = createChatRequest('Write this contact as JSON with name, email and phone: Bo Chen, bo@example.com, 555-0142')
  const { object } = await complete({ ...request, json_schema, n_predict: 80 })
  assert.deepEqual(object, { name: 'Bo Chen', email: 'bo@example.com', phone: '555-0142' })
})

test('json-key-order', async () => {
  const shortString = { type: 'string', maxLength: 12 }
  for (let seed = 0; seed < 5; seed++) {
    const { text } = await complete({ json_schema: createObjectSchema({ working: shortString, verdict: shortString, advice: shortString }), temperature: 1, seed })
    assert.deepEqual(Object.keys(JSON.parse(text)), ['working', 'verdict', 'advice'])
  }
})

test('completion describes a compiled grammar as it does its source, and is greedy by default', async () => {
  const messages = [{ role: 'user', content: 'Invent a name.' }]
  const json_schema = { type: 'string', maxLength: 20, description: 'A name' }
  const { prompt, chat_parser } = shared.llm.getFormattedChat(messages, undefined, { json_schema })
  assert.match(prompt, /A name/)
  const expected = await shared.llm.completion({ prompt, temperature: 0, json_schema })
  for (const options of [{ messages, json_schema }, { messages, grammar: await compileGrammar({ json_schema }) }, { prompt, chat_parser }]) {
    const { text, tokens_evaluated } = await shared.llm.completion(options)
    assert.deepEqual([text, tokens_evaluated], [expected.text, expected.tokens_evaluated])
  }
})
