import assert from 'node:assert/strict'
import { test } from 'node:test'
import { setImmediate as nextEventLoopTick } from 'node:timers/promises'
import { PartialJson } from '../dist/partial-json.js'
import { createChatRequest, LONG_RUNNING_REQUEST, useSharedModel } from './support/model.mjs'
import { createRandom } from './support/random.mjs'

const shared = useSharedModel()
const joinTokens = (chunks) => chunks.map(({ token }) => token).join('')

async function collectChunks(stream) {
  const chunks = []
  for await (const chunk of stream) chunks.push(chunk)
  return chunks
}

test('a stream yields the text, and the partial object', async () => {
  const list = { type: 'array', items: { type: 'string', maxLength: 12 }, minItems: 3, maxItems: 3 }
  const json_schema = { type: 'object', properties: { fruits: list }, required: ['fruits'] }
  const stream = shared.llm.stream({ ...createChatRequest('List three fruits.'), json_schema, speculative: false })
  const chunks = await collectChunks(stream)
  const { text, object } = await stream.result
  assert.deepEqual([joinTokens(chunks), chunks.at(-1).accumulated_text, chunks.at(-1).partial], [text, text, object])
  assert.deepEqual([...new Set(chunks.map(({ partial }) => partial?.fruits?.length).filter(Boolean))], [1, 2, 3])
})

test('utf8-split-across-tokens', async () => {
  const literal = '🦩ñ語🧭'
  const options = { prompt: 'Birds:', grammar: `root ::= "${literal}"`, temperature: 0 }
  const full = await shared.llm.completion(options)
  assert.equal(full.text, literal)
  for (let n_predict = full.tokens_predicted; n_predict >= 1; n_predict--) {
    const stream = shared.llm.stream({ ...options, n_predict })
    const chunks = await collectChunks(stream)
    assert.equal(joinTokens(chunks), (await stream.result).text)
    assert.ok(literal.startsWith(joinTokens(chunks)))
    assert.ok(chunks.every((chunk) => chunk.token.isWellFormed() && !('partial' in chunk)))
  }
})

test('breaking out of the loop aborts the completion', async () => {
  const stream = shared.llm.stream(LONG_RUNNING_REQUEST)
  for await (const chunk of stream) if (chunk.token) break
  assert.equal((await stream.result).finish_reason, 'abort')
})

test('a consumer that starts after completion receives every chunk', async () => {
  const stream = shared.llm.stream({ ...LONG_RUNNING_REQUEST, n_predict: 5 })
  const { text } = await stream.result
  assert.equal(joinTokens(await collectChunks(stream)), text)
})

test('an error rejects both the iterator and the result, and is never unhandled', async () => {
  await assert.rejects(collectChunks(shared.llm.stream({ prompt: 'a', regex: '(' })), { code: 'ERR_CONSTRAINT_INVALID' })
  const stream = shared.llm.stream()
  await nextEventLoopTick()
  await assert.rejects(stream.result, { code: 'ERR_INVALID_ARGUMENT' })
})

test('partial JSON omits incomplete keys, literals and escapes', () => {
  const cases = [
    [' ', undefined],
    ['{"na', {}],
    ['{"name": ', {}],
    ['{"name": "A\\u00', { name: 'A' }],
    ['{"a": [1, 2', { a: [1] }],
    ['[true, {"b": [nu', [true, { b: [] }]],
    ['"\\ud83e', ''],
    ['"\\ud83e\\udda9', '🦩'],
  ]
  for (const [text, expected] of cases) assert.deepEqual(new PartialJson().push(text)(), expected, text)
})

test('partial JSON is independent of chunk boundaries, and earlier snapshots are not mutated', () => {
  const text = '{"__proto__": {"x": 1}, "": [[], {}, -1.5e3, null, "\\"\\\\\\/\\n\\ud83e\\udda9🦩\\ud83e"],\r\n\t"a": 1, "a": false}'
  const characters = [...text]
  const parser = new PartialJson()
  const snapshots = characters.map((character) => parser.push(character))
  for (const [index, snapshot] of snapshots.entries())
    assert.deepEqual(snapshot(), new PartialJson().push(characters.slice(0, index + 1).join(''))())
  assert.deepEqual(snapshots.at(-1)(), JSON.parse(text))
  assert.equal(snapshots.at(-1)().x, undefined)
})

test('partial JSON parses random values with random formatting and chunk boundaries', () => {
  const { nextInt, choose } = createRandom(Number(process.env.FUZZ_SEED ?? 1))
  const generateList = (generate) => Array.from({ length: nextInt(4) }, generate)
  const generateString = () => `"${generateList(() => choose(['a', 'é', '🦩', '__proto__', '}', ',', ' ', '\\"', '\\\\', '\\n', '\\/', '\\u0041', '\\ud83e', '\\udda9'])).join('')}"`
  const generateWhitespace = () => choose(['', '', ' ', '\r\n\t'])
  // Each generator returns [text, value]. Node 26's JSON.parse can confuse an escaped key with an earlier object's, so it is used only for scalars.
  const withParsedValue = (generate) => () => [generate()].flatMap((text) => [text, JSON.parse(text)])
  const scalarGenerators = [generateString, () => choose(['0', '-0', '12', '-1.5E+3', '1e999', 'true', 'false', 'null'])].map(withParsedValue)
  function generateArray(depth) {
    const items = generateList(() => [generateWhitespace(), ...generateValue(depth)])
    return [`[${items.map(([whitespace, text]) => whitespace + text).join()}${generateWhitespace()}]`, items.map((item) => item[2])]
  }
  function generateObject(depth) {
    const members = generateList(() => [generateString(), `${generateWhitespace()}:${generateWhitespace()}`, ...generateValue(depth)])
    const entries = members.map((member) => [JSON.parse(member[0]), member[3]])
    return [`{${members.map(([key, colon, text]) => key + colon + text).join()}${generateWhitespace()}}`, Object.fromEntries(entries)]
  }
  const generateValue = (depth) => choose(depth > 0 ? [...scalarGenerators, generateArray, generateObject] : scalarGenerators)(depth - 1)

  for (let iteration = Number(process.env.FUZZ_CASES ?? 2000); iteration > 0; iteration--) {
    const [text, expected] = choose([generateArray, generateObject])(4)
    const [characters, parser] = [[...text], new PartialJson()]
    let [prefix, snapshot] = ['', undefined]
    while (characters.length > 0) {
      const chunk = characters.splice(0, nextInt(12)).join('')
      snapshot = parser.push(chunk)
      assert.deepEqual(snapshot(), new PartialJson().push((prefix += chunk))(), text)
    }
    assert.deepEqual(snapshot(), expected, text)
  }
})
