#!/usr/bin/env node
// Samples under schemas that need a guard or a rewrite, and counts how the requests end. An invalid object fails the run.
//
//   node bench/dead-ends.mjs --model M.gguf --peers DIR [--seeds 10] [--package DIR]
//
// --peers is a directory with ajv and ajv-formats installed. The schemas are model-written.
import assert from 'node:assert/strict'
import { parseArgs } from 'node:util'
import { createAjv, createArray, createObjectSchema, createStringOptions, requireTramline } from './support.mjs'

const { values: args } = parseArgs({ options: createStringOptions(['model', 'peers', 'package'], { seeds: '10' }) })
const { loadModel } = requireTramline(args.package)
const ajv = createAjv(args.peers, 'ajv/dist/2020')

const createUniqueArraySchema = (items, minItems, maxItems) => ({ type: 'array', items, minItems, maxItems, uniqueItems: true })
const word = { type: 'string', maxLength: 16 }
const TASKS = {
  'unique words': ['List five fruits.', createUniqueArraySchema(word, 5, 5)],
  'a whole enum, unique': ['Rank the seasons.', createUniqueArraySchema({ enum: ['spring', 'summer', 'autumn', 'winter'] }, 4, 9)],
  'unique digits': ['Shuffle the digits.', createUniqueArraySchema({ type: 'integer', minimum: 0, maximum: 9 }, 8, 10)],
  'unique objects': ['List three switch settings.', createUniqueArraySchema(createObjectSchema({ room: { enum: ['hall', 'attic'] }, on: { type: 'boolean' } }), 3, 4)],
  contains: ['List some scores, with two of 90 or more.', { type: 'array', items: { type: 'integer' }, contains: { minimum: 90 }, minContains: 2, maxItems: 5 }],
  'not a constant': ['What is the capital of France?', createObjectSchema({ city: { ...word, not: { const: 'Paris' } } })],
  'not a multiple': ['Give an odd number.', createObjectSchema({ number: { type: 'integer', minimum: 1, maximum: 999, not: { multipleOf: 2 } } })],
  'overlapping oneOf': ['Give a number.', createObjectSchema({ number: { type: 'integer', maximum: 999, oneOf: [{ multipleOf: 3 }, { multipleOf: 5 }] } })],
  'if, then, else': [
    'Give a country and a postcode.',
    createObjectSchema({ country: { enum: ['US', 'NL'] }, code: word }, JSON.parse(`{
      "if": { "properties": { "country": { "const": "US" } } },
      "then": { "properties": { "code": { "pattern": "^[0-9]{5}$" } } },
      "else": { "properties": { "code": { "pattern": "^[0-9]{4} [A-Z]{2}$" } } } }`)),
  ],
  dependencies: ['Describe a payment.', { type: 'object', properties: { card: word, address: word }, dependentRequired: { card: ['address'] }, minProperties: 1 }],
  'a map': ['Give three prices.', { type: 'object', propertyNames: { pattern: '^[a-z]{1,8}$' }, additionalProperties: { type: 'number' }, minProperties: 3, maxProperties: 3 }],
  'a word boundary': ['Write a few words about a cat.', createObjectSchema({ text: { type: 'string', maxLength: 60, pattern: '\\bcat\\b' } })],
  'a mirrored backreference': ['Give a code of four digits from 1 to 3.', createObjectSchema({ code: { type: 'string', pattern: '^([1-3])([1-3])\\2\\1$' } })],
  'a repeated lookbehind': ['Give a short slug.', createObjectSchema({ slug: { type: 'string', pattern: '^([a-z-](?<![aeiou-]{2})){4,12}$' } })],
  'a backreference': ['Give a code with equal halves, such as 12-12.', createObjectSchema({ code: { type: 'string', pattern: '^([0-9]{2})-\\1$' } })],
}

const llm = await loadModel({ model: args.model, n_ctx: 2048, n_parallel: 8 })
const table = {}
for (const [name, [content, json_schema]] of Object.entries(TASKS)) {
  const row = (table[name] = { valid: 0, 'dead end': 0, incomplete: 0 })
  async function runRequest(seed) {
    try {
      const result = await llm.completion({ messages: [{ role: 'user', content: `${content} Answer in JSON.` }], json_schema, seed, n_predict: 200 })
      // `result.object` may contain a bigint, which Ajv does not accept as an integer.
      assert.ok(!result.complete || ajv.validate(json_schema, JSON.parse(result.content)), result.text)
      row[result.complete ? 'valid' : 'incomplete']++
    } catch (error) {
      if (error.code !== 'ERR_CONSTRAINT_DEAD_END') throw error
      row['dead end']++
    }
  }
  await Promise.all(createArray(Number(args.seeds), runRequest))
}
console.table(table)
await llm.release()
