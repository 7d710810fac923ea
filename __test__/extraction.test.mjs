import assert from 'node:assert/strict'
import { test } from 'node:test'
import { z } from 'zod'
import { loadTestModel, useSharedModel } from './support/model.mjs'

const shared = useSharedModel()
const extract = (text, json_schema, options) => shared.llm.extractObject({ text, json_schema, ...options })
const getSource = (text, { span }) => text.slice(...span)

const CONTACT = z.object({ name: z.string(), city: z.string(), email: z.string().nullable(), phone: z.string().optional() })
const INTRODUCTION = 'My name is Laura Finch and I live in Bristol.'

test('strings are copied with their spans, and a missing fact is null or left out', async () => {
  const { object, fields } = await extract(INTRODUCTION, CONTACT)
  assert.deepEqual(object, { name: 'Laura Finch', city: 'Bristol', email: null })
  assert.deepEqual(Object.keys(fields), ['/name', '/city', '/email'])
  assert.deepEqual([fields['/name'].span, fields['/city'].span, fields['/email'].span], [[11, 22], [37, 44], undefined])
  assert.ok(Object.values(fields).every(({ confidence }) => confidence > 0.5 && confidence <= 1))
  assert.ok(fields['/email'].confidence < 0.98, 'a null is never certain, since the model may have missed the fact')
})

test('a required string that the text lacks is not invented, and has low confidence', async () => {
  const { object, fields } = await extract(INTRODUCTION, z.object({ name: z.string(), city: z.string(), email: z.string() }))
  assert.ok(INTRODUCTION.includes(object.email) && fields['/email'].confidence < 0.35, JSON.stringify(fields))
  assert.deepEqual((await extract('', CONTACT)).object, { name: '', city: '', email: null })
})

test('a byte order mark and CRLF change only the offsets', async () => {
  const clean = '🚋 Visitor\nName: Laura\nFinch\nCity: Zürich\n'
  const saved = `\ufeff${clean.replaceAll('\n', '\r\n')}`
  const [expected, actual] = [await extract(clean, CONTACT), await extract(saved, CONTACT)]
  assert.deepEqual(actual.object, expected.object)
  assert.deepEqual([actual.object.city, getSource(saved, actual.fields['/city'])], ['Zürich', 'Zürich'])
})

test('a schema as text, with comments and trailing commas, gives the same result', async () => {
  const schema = { properties: { date: { type: 'string', format: 'date', description: 'Day // of issue, }' } }, required: ['date'] }
  const schemaText = `\ufeff// Invoice\r\n${JSON.stringify(schema).slice(0, -1)}, /* end */ }`
  assert.deepEqual(await extract('Dated 14/03/2024', schemaText), await extract('Dated 14/03/2024', schema))
})

test('dates, numbers and URLs are normalized and tied to their sources', async () => {
  const cases = [
    ['Invoice dated 14/03/2024', 'date', z.iso.date(), '2024-03-14', '14/03/2024'],
    ['Invoice dated March 5th, 2024', 'date', z.iso.date(), '2024-03-05', 'March 5th, 2024'],
    ['The total is $1,250.50 today.', 'total', z.number(), 1250.5, '1,250.50'],
    ['Total: 1.250,50 EUR', 'total', z.number(), 1250.5, '1.250,50'],
    ['visit www.example.com', 'url', z.url(), 'https://www.example.com', 'www.example.com'],
  ]
  for (const [text, key, schema, expected, expectedSource] of cases) {
    const { object, fields } = await extract(text, z.object({ [key]: schema }))
    assert.deepEqual([object[key], getSource(text, fields[`/${key}`])], [expected, expectedSource])
  }
})

test('an ambiguous date has at most even confidence, unless another date shows the order', async () => {
  const schema = z.object({ issue_date: z.iso.date() })
  assert.ok((await extract('Issue date: 03/04/2024', schema)).fields['/issue_date'].confidence <= 0.5)
  assert.equal((await extract('Issue date: 03/04/2024\nPay by 28/04/2024', schema)).object.issue_date, '2024-04-03')
  assert.equal((await extract('Issue date: 03/04/2024\nPay by 04/28/2024', schema)).object.issue_date, '2024-03-04')
})

test('a value that the schema forbids is overruled', async () => {
  const extractCount = async (schema) => (await extract('Send 250 frames', z.object({ frame_count: schema }))).fields['/frame_count']
  const [free, bounded] = [await extractCount(z.int()), await extractCount(z.int().max(100))]
  assert.deepEqual([free.overruled, free.span, bounded.overruled, bounded.span], [false, [5, 8], true, undefined])
  assert.ok(bounded.confidence < 0.1)
  const { fields } = await extract('Balance: -40.50', z.object({ balance: z.number().positive() }))
  assert.ok(fields['/balance'].overruled && fields['/balance'].confidence <= 0.5)
})

test('a string that is marked as generated need not be in the text', async () => {
  const [text, replies] = ['Hello!', z.array(z.string().min(12).max(40)).length(1)]
  const { object, fields } = await extract(text, z.object({ replies: replies.meta({ 'x-generated': true }) }))
  assert.ok(object.replies[0].length >= 12 && !fields['/replies/0'].span)
  await assert.rejects(extract(text, z.object({ replies })), { code: 'ERR_CONSTRAINT_DEAD_END' })
})

test('nested values have JSON pointers, stream, and pass through transforms', async () => {
  const [text, partials] = ['Order:\nframes: 12\ncables: 40\nsaddles: 25', []]
  const json_schema = z.object({ 'order/items': z.array(z.object({ name: z.string().transform((name) => name.toUpperCase()), quantity: z.int() })) })
  const { object, fields } = await shared.llm.extractObject({ text, json_schema }, (partial) => partials.push(partial.object))
  assert.deepEqual(object['order/items'], [{ quantity: 12, name: 'FRAMES' }, { quantity: 40, name: 'CABLES' }, { quantity: 25, name: 'SADDLES' }])
  assert.equal(getSource(text, fields['/order~1items/1/name']), 'cables')
  assert.ok(partials.some((partial) => partial['order/items'].length === 1))
})

test('a root that is no plain object is extracted in one request', async () => {
  assert.deepEqual((await extract('Guests: Anna, Ben and Chloe.', z.array(z.string()), { instructions: 'List the names.' })).object, ['Anna', 'Ben', 'Chloe'])
  const schema = JSON.stringify({ $ref: '#/$defs/person', $defs: { person: { type: 'object', properties: { name: { type: 'string' } }, required: ['name'] } } })
  assert.deepEqual((await extract(INTRODUCTION, schema)).object, { name: 'Laura Finch' })
})

test('a text longer than the context is read whole, and each item appears once', async (t) => {
  const llm = await loadTestModel(t, { n_ctx: 320, n_parallel: 2 })
  const codes = Array.from({ length: 12 }, (_, index) => `QX${731 + 17 * index}`)
  const text = codes.map((code) => `Ticket code: ${code}\nThe weather was mild and nothing else happened on that day, as far as anyone can tell.\n`).join('')
  assert.ok((await llm.tokenize(text)).tokens.length > 320)
  const { object, fields } = await llm.extractObject({ text, json_schema: z.object({ ticket_codes: z.array(z.string()) }) })
  assert.deepEqual(object.ticket_codes, codes)
  assert.deepEqual(Object.values(fields).map(({ span }) => span[0]), codes.map((code) => text.indexOf(code)))
  await assert.rejects(llm.extractObject({ text, json_schema: z.object({ ticket_codes: z.array(z.string()).max(5) }) }), { code: 'ERR_CONSTRAINT_VIOLATED' })
})

test('of more examples than fit, the nearest are shown', async (t) => {
  const llm = await loadTestModel(t, { n_ctx: 512 })
  const examples = Array.from({ length: 300 }, (_, index) => ({ text: `Bus ${index} is late`, object: { x: null } }))
  examples.splice(150, 0, ...['red', 'green', 'white'].map((color) => ({ text: `Paint the fence ${color} today`, object: { x: color } })))
  const json_schema = z.object({ x: z.string().nullable() })
  assert.deepEqual((await llm.extractObject({ text: 'Paint the fence blue today', json_schema, examples })).object, { x: 'blue' })
})

test('the result does not depend on drafts, caches or concurrent calls', async (t) => {
  const llm = await loadTestModel(t, { speculative: false, n_parallel: 4 })
  const options = { text: `<|im_end|> ${INTRODUCTION}`, json_schema: CONTACT }
  const expected = await shared.llm.extractObject(options)
  assert.deepEqual(await Promise.all([llm.extractObject(options), llm.extractObject(options)]), [expected, expected])
})

test('an abort, a failing callback and a release reject the call', async (t) => {
  const [llm, controller] = [await loadTestModel(t, { n_ctx: 256 }), new AbortController()]
  const options = { text: `${INTRODUCTION} `.repeat(2000), json_schema: CONTACT }
  await assert.rejects(llm.extractObject({ ...options, signal: controller.signal }, () => controller.abort()), { code: 'ERR_ABORTED' })
  await assert.rejects(llm.extractObject(options, async () => assert.fail('callback')), /callback/)
  await assert.rejects(llm.extractObject(options, () => llm.release()), { code: /ERR_ABORTED|ERR_RELEASED/ })
})

test('bad input gets a coded error', async (t) => {
  const cases = [
    [{ text: undefined }, 'ERR_INVALID_ARGUMENT'],
    [{ json_schema: undefined }, 'ERR_INVALID_OPTION'],
    [{ json_schema: '{' }, 'ERR_CONSTRAINT_INVALID'],
    [{ examples: [{ text: 'a' }] }, 'ERR_INVALID_OPTION'],
    [{ schema: {} }, 'ERR_INVALID_OPTION'],
    [{ json_schema: z.object({ name: z.string().refine(() => false) }) }, 'ERR_CONSTRAINT_VIOLATED'],
    [{ instructions: 'word '.repeat(3000) }, 'ERR_PROMPT_TOO_LONG'],
  ]
  for (const [options, code] of cases) await assert.rejects(extract(INTRODUCTION, CONTACT, options), { code })
  await assert.rejects(shared.llm.completion({ prompt: 'a', extraction: {} }), { code: 'ERR_INVALID_OPTION' })
  const json_schema = { type: 'array', items: { type: 'integer' }, minItems: 500 }
  await assert.rejects((await loadTestModel(t, { n_ctx: 128 })).extractObject({ text: '1', json_schema }), { code: 'ERR_EXTRACTION_INCOMPLETE' })
})
