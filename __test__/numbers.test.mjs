import assert from 'node:assert/strict'
import { test } from 'node:test'
import { generateText, Output, streamText } from 'ai'
import { compileGrammar } from 'tramline'
import { tramline } from 'tramline/ai-sdk'
import { z } from 'zod'
import { useSharedModel } from './support/model.mjs'

const shared = useSharedModel()
const THIRTY_DIGITS = 123456789012345678901234567891n

/** The prefill is the whole text, so the model has nothing to choose. */
const completeText = (json_schema, text) => shared.llm.completion({ prompt: 'JSON:', json_schema, prefill_text: text })

test('an integer outside the safe range is a bigint, and other numbers are doubles', async () => {
  const text = '[9007199254740991,-9007199254740993,1234567890123456789.00,1e300,2.5e-99,0.12345678901234567890,"12345678901234567890",true]'
  const { object } = await completeText({}, text)
  assert.deepEqual(object, [2 ** 53 - 1, -9007199254740993n, 1234567890123456789n, 1e300, 2.5e-99, 0.12345678901234568, '12345678901234567890', true])
})

test('a number that is neither exact nor a rounded fraction is an error with the text', async () => {
  for (const text of ['[12345678901234567891.5]', '[1.234567890123456789e18]']) {
    await assert.rejects(completeText({}, text), { code: 'ERR_CONSTRAINT_VIOLATED', text })
  }
})

test('a long constant is exact, from JSON text or a bigint, in the object and in partial objects', async () => {
  const expected = Object.fromEntries([['__proto__', [THIRTY_DIGITS]]])
  for (const json_schema of [`{"const": {"__proto__": [${THIRTY_DIGITS}]}}`, { const: expected }]) {
    let partial
    const { object } = await shared.llm.completion({ prompt: 'JSON:', json_schema, temperature: 0 }, (chunk) => (partial = chunk.partial))
    assert.deepEqual([object, partial], [expected, expected])
  }
})

test('bounds, divisors and uniqueness apply to every digit of an integer', async () => {
  const large = 86400n * 10n ** 45n
  const cases = [
    [{ enum: [THIRTY_DIGITS, 5n] }, [THIRTY_DIGITS, 5], [THIRTY_DIGITS - 1n]],
    [{ type: 'integer', minimum: -THIRTY_DIGITS, maximum: large + 1n }, [-THIRTY_DIGITS, large + 1n], [-THIRTY_DIGITS - 1n, large + 2n]],
    [`{"exclusiveMinimum": ${THIRTY_DIGITS}, "exclusiveMaximum": ${THIRTY_DIGITS + 2n}}`, [THIRTY_DIGITS + 1n], [THIRTY_DIGITS, THIRTY_DIGITS + 2n]],
    [{ type: 'integer', multipleOf: 86400 }, [large + 86400n], [large + 1n]],
    [{ uniqueItems: true }, [`[${large},${large + 1n}]`], [`[${large},${large}.0]`]],
    ['{"maxLength": 99999999999999999999, "const": "12345678901234567890"}', ['"12345678901234567890"'], []],
  ]
  for (const [json_schema, valid, invalid] of cases) {
    const grammar = await compileGrammar({ json_schema })
    assert.deepEqual([...valid, ...invalid].filter((value) => grammar.accepts(String(value))), valid)
  }
  await assert.rejects(compileGrammar({ json_schema: { const: 10n ** 400n } }), { code: 'ERR_CONSTRAINT_INVALID' })
})

test('a Standard Schema gets a number only if that has the same digits', async () => {
  assert.deepEqual((await completeText(z.array(z.number()), '[602200000000000000000000]')).object, [6.022e23])
  const text = '[1234567890123456789]'
  assert.deepEqual((await completeText(z.array(z.any()), text)).object, [1234567890123456789n])
  await assert.rejects(completeText(z.array(z.number()), text), { code: 'ERR_CONSTRAINT_VIOLATED', text })
})

test('the AI SDK gets an error instead of a rounded number', async () => {
  const text = '{"id":1234567890123456789}'
  const options = { model: tramline(shared.llm), prompt: 'JSON:', output: Output.json(), providerOptions: { tramline: { prefill_text: text } }, maxOutputTokens: 1 }
  await assert.rejects(generateText(options), { code: 'ERR_CONSTRAINT_VIOLATED', text })
  const errors = []
  await streamText({ ...options, onError: ({ error }) => errors.push(error.code) }).consumeStream()
  assert.deepEqual(errors, ['ERR_CONSTRAINT_VIOLATED'])
})
