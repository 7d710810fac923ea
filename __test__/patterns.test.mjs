import assert from 'node:assert/strict'
import { test } from 'node:test'
import { compileGrammar, loadVocabulary } from 'tramline'
import { createRandom } from './support/random.mjs'

const acceptsValue = (grammar, value) => grammar.accepts(JSON.stringify(value))

function* iterateTexts(alphabet, maxLength, prefix = '') {
  yield prefix
  if (prefix.length < maxLength) for (const character of alphabet) yield* iterateTexts(alphabet, maxLength, prefix + character)
}

/** Follows random allowed tokens. Returns undefined if the text has not ended after `maxTokens`. */
function sampleText(matcher, tokens, random, maxTokens) {
  let text = ''
  for (let count = 0; count < maxTokens; count++) {
    const allowed = matcher.validTokens()
    assert.notEqual(allowed.length, 0, `dead end after ${text}`)
    const token = random.choose(allowed)
    if (token === tokens.length) return text
    matcher.accept(token)
    text += tokens[token]
  }
  return undefined
}

const LOOKAROUND_PATTERNS = [
  '(?<=-)a+', '(?<!a)b(?!a)', '\\bab\\b', '\\Ba', '^(?!-)[ab-]+(?<!-)$', '(^|-)a\\b', '\\b(a|-b)\\b|^bb$', '^(?=.*\\ba\\b).*b$',
  '^(?!.*(ab|ba)).*$', '(?<=a.)(?<!b)-', '(?<=a+b)-', '^a?\\b-', '^(a+-?){1,2}$', 'a(\\b-)?b',
]
const GUARDED_PATTERNS = ['(?<=^|-)a', '^(a\\b-?)+$', '(?=a)(?<!b)', '^(.)-?\\1', '(?<!-)a|(?<=^b)b']

test('a pattern and its negation agree with RegExp', async () => {
  for (const pattern of [...LOOKAROUND_PATTERNS, ...GUARDED_PATTERNS]) {
    const grammar = await compileGrammar({ json_schema: { type: 'string', pattern, maxLength: 9 } })
    const negation = await compileGrammar({ json_schema: { type: 'string', not: { pattern } } })
    for (const text of iterateTexts('ab-"', 5)) {
      const isMatch = new RegExp(pattern).test(text)
      assert.deepEqual([acceptsValue(grammar, text), acceptsValue(negation, text)], [isMatch, !isMatch], `${pattern} on ${text}`)
    }
  }
})

test('lookarounds and word boundaries lead to no dead end', async () => {
  const tokens = ['a', 'b', '-', 'ab', '"']
  const [vocabulary, random] = [await loadVocabulary(tokens), createRandom(1)]
  for (const pattern of LOOKAROUND_PATTERNS) {
    const grammar = await compileGrammar({ json_schema: { type: 'string', pattern, maxLength: 6 } })
    for (let run = 0; run < 30; run++) assert.match(JSON.parse(sampleText(grammar.matcher(vocabulary), tokens, random, 20)), new RegExp(pattern))
  }
})

test('a forbidden word works with a large maxLength', async () => {
  const vocabulary = await loadVocabulary(['"', 'TO', 'DO', 'TODO', 'lorem ', 'é'])
  for (const keywords of [{ pattern: '^(?!.*(TODO|lorem)).*$' }, { not: { pattern: 'TODO|lorem' } }]) {
    const matcher = (await compileGrammar({ json_schema: { type: 'string', maxLength: 30_000, ...keywords } })).matcher(vocabulary)
    assert.equal(matcher.acceptString('"éTO'), true)
    assert.deepEqual(matcher.validTokens(), [0, 1, 5])
    assert.equal(matcher.acceptString('é'.repeat(29_997)), true)
    assert.deepEqual(matcher.validTokens(), [0])
  }
})

test('a validation limit is an error, not a rejection', async () => {
  const grammar = await compileGrammar({ json_schema: { type: 'string', pattern: '^(a*)*\\1(?<!a)$|c' } })
  assert.throws(() => acceptsValue(grammar, `${'a'.repeat(40)}c`), { code: 'ERR_CONSTRAINT_TOO_COMPLEX' })
})

test('the format regex allows only what RegExp accepts', async () => {
  const grammar = await compileGrammar({ json_schema: { type: 'string', format: 'regex' } })
  const fragments = [...'()[]{}^$*+?|-,.\\azZ019é😀', '(?:', '(?<=', '(?!', '(?<n>', '\\b', '\\d', '\\x41', '\\u00e9', '\\k<n>', '{2,10}', '{12,10}', '[a-', '\\077']
  const random = createRandom(1)
  let acceptedCount = 0
  for (let run = 0; run < 30_000; run++) {
    const source = Array.from({ length: 1 + random.nextInt(7) }, () => random.choose(fragments)).join('')
    if (!acceptsValue(grammar, source)) continue
    assert.doesNotThrow(() => new RegExp(source))
    acceptedCount++
  }
  assert.ok(acceptedCount > 2000)
  const valid = ['', '^(?<year>\\d{4})-(?<month>0[1-9]|1[0-2])$', '^[\\w.+-]+@([a-z0-9-]+\\.)+[a-zа-я]{2,63}?$', '(?<!\\$)\\b\\p{L}+', '^{.*}$', '[^\\x00-\\x1F\\]-]']
  assert.deepEqual(valid.filter((source) => !acceptsValue(grammar, source)), [])
})

test('formats allow valid values and no others', async () => {
  const cases = {
    url: [['https://example.com', 'ftp://me:pw@8.8.8.8:21/a?b#c'], ['example.com', 'http://localhost', 'http://10.0.0.1', 'http://a.com/b c']],
    byte: [['', 'YQ==', 'YWI=', 'YWJj'], ['Y', 'YQ=', 'YQ==YQ==']],
    time: [['08:30:59.25Z'], ['08:30:59', '08:30:59.99999999999999999Z']],
    'iso-time': [['08:30:00', '08:30:00+0200'], ['8:30']],
    'iso-date-time': [['2024-02-29 08:30:00'], ['2023-02-29T08:30:00']],
    'json-pointer-uri-fragment': [['#', '#/a%20b/~0'], ['/a', '#/a b']],
    'uri-template': [['/a{/b,c*}'], ['{a.b}']],
    int32: [[2 ** 31 - 1, -(2 ** 31)], [2 ** 31, 0.5]],
    int64: [[2 ** 53], [1e19]],
  }
  for (const [format, [valid, invalid]] of Object.entries(cases)) {
    const grammar = await compileGrammar({ json_schema: { format } })
    assert.deepEqual([...valid, ...invalid].filter((value) => acceptsValue(grammar, value)), valid)
  }
})
