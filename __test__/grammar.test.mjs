import assert from 'node:assert/strict'
import { test } from 'node:test'
import { compileGrammar, computeMasks, loadVocabulary } from '../dist/index.js'

const TOKENS = ['</s>', '<tool>', 'a', 'b', 'ab', 'c', ' ', '1', '<', 'tool>', Uint8Array.of(0xc3), Uint8Array.of(0xa9)]
const vocabulary = await loadVocabulary(TOKENS, { eos_tokens: [0], special_tokens: [1] })
const getTokenId = (token) => TOKENS.indexOf(token)
const createMatcher = async (constraint, targetVocabulary = vocabulary) => (await compileGrammar(constraint)).matcher(targetVocabulary)
const invalidArgument = { code: 'ERR_INVALID_ARGUMENT' }

const SAME_LANGUAGE = [
  { grammar: 'root ::= "ab"+ "c"' },
  { ebnf: 'Text = "ab" { "ab" } "c" .' },
  { regex: '(ab)+c' },
  { lark: 'start: "ab"+ "c"' },
]

for (const constraint of SAME_LANGUAGE) {
  test(`a matcher consumes tokens under ${Object.keys(constraint)}`, async () => {
    const matcher = await createMatcher(constraint)
    assert.deepEqual(matcher.validTokens(), [getTokenId('a'), getTokenId('ab')])
    assert.deepEqual(matcher.mask(), Uint32Array.of((1 << getTokenId('a')) | (1 << getTokenId('ab'))))
    assert.deepEqual(matcher.expected(), { forced: 'ab', bytes: [97] })
    assert.equal(matcher.accept(getTokenId('c')), false)
    assert.equal(matcher.accept(getTokenId('a')), true)

    const copy = matcher.clone()
    assert.equal(matcher.acceptString('bab1'), false)
    assert.equal(matcher.acceptString('babc'), true)
    assert.equal(matcher.isComplete(), true)
    assert.equal(matcher.accept(0), true)
    assert.deepEqual(matcher.validTokens(), [0])
    assert.deepEqual(copy.validTokens(), [getTokenId('b')])

    matcher.rollback(2)
    assert.deepEqual(matcher.validTokens(), [getTokenId('b')])
    matcher.reset()
    assert.deepEqual(matcher.validTokens(), [getTokenId('a'), getTokenId('ab')])
  })
}

test('applyMask disallows the other tokens and the padding', async () => {
  const logits = new Float32Array(70).fill(2)
  ;(await createMatcher({ choices: ['c', '1'] })).applyMask(logits)
  assert.deepEqual(logits, logits.map((_, token) => ([getTokenId('c'), getTokenId('1')].includes(token) ? 2 : -Infinity)))
})

test('nothing is forced past a point where the text may end', async () => {
  assert.equal((await createMatcher({ grammar: 'root ::= "ab" "c"?' })).expected().forced, 'ab')
})

test('a special token never matches as text, and a character may span tokens', async () => {
  const matcher = await createMatcher({ grammar: 'root ::= "<tool>é"' })
  assert.deepEqual(matcher.validTokens(), [getTokenId('<')])
  assert.equal(matcher.acceptString('<tool>'), true)
  assert.deepEqual(matcher.validTokens(), [10])
  assert.equal(matcher.accept(10) && matcher.accept(11) && matcher.isComplete(), true)
})

test('token lists are decoded according to their encoding', async () => {
  const decodeTokens = async (tokens, encoding) => {
    const list = await loadVocabulary(tokens, { encoding })
    assert.deepEqual(list.eosTokens, [tokens.length])
    return tokens.map((_, token) => Buffer.from(list.bytes(token)).toString())
  }
  assert.deepEqual(await decodeTokens(['Ġhi', 'Ċ', 'Ã©', '語'], 'byte_level'), [' hi', '\n', 'é', '語'])
  assert.deepEqual(await decodeTokens(['▁hi', '<0x0A>', 'é'], 'sentencepiece'), [' hi', '\n', 'é'])

  const duplicates = await loadVocabulary(['<0x61>', 'a', '▁a'], { encoding: 'sentencepiece' })
  assert.deepEqual((await createMatcher({ grammar: 'root ::= "a"' }, duplicates)).validTokens(), [0, 1])
})

test('the mask cache is shared, counted and bounded', async () => {
  const getCacheStats = async (mask_cache_size) => {
    const grammar = await compileGrammar({ grammar: 'root ::= "a" "b"', mask_cache_size })
    for (const matcher of [grammar.matcher(vocabulary), grammar.matcher(vocabulary)]) {
      matcher.mask()
      matcher.accept(getTokenId('a'))
      matcher.mask()
    }
    return grammar.matcher(vocabulary).cacheStats()
  }
  assert.deepEqual(await getCacheStats(undefined), { hits: 2, misses: 2 })
  assert.deepEqual(await getCacheStats(1), { hits: 0, misses: 4 })
})

test('computeMasks fills a row for each matcher, from its state at the call', async () => {
  const matchers = await Promise.all([...SAME_LANGUAGE, { json_schema: { type: 'integer' } }].map((constraint) => createMatcher(constraint)))
  matchers[1].acceptString('abc')
  const expected = Uint32Array.from(matchers.flatMap((matcher) => [...matcher.mask(), 0]))
  const out = new Uint32Array(2 * matchers.length).fill(0xffffffff)
  const done = computeMasks(matchers, out)
  matchers[0].accept(getTokenId('a'))
  assert.deepEqual(await done, [null, null, null, null, null])
  assert.deepEqual(out, expected)
  assert.equal(out[2], 1)
})

test("one matcher's failure does not affect the others", async () => {
  // Each split of the 1,000 letters is a separate parse.
  const ambiguousGrammar = 'root ::= root root root "c" | root root "b" | root root "a" | "a" | "a" root "a"'
  const longTokens = await loadVocabulary(['a'.repeat(1000), 'c'])
  const matchers = [await createMatcher({ grammar: ambiguousGrammar }, longTokens), await createMatcher({ choices: ['c'] }, longTokens)]
  const out = Uint32Array.of(7, 7)
  const errors = await computeMasks(matchers, out)
  assert.deepEqual(errors.map((error) => error?.code), ['ERR_CONSTRAINT_TOO_COMPLEX', undefined])
  assert.deepEqual(out, Uint32Array.of(0, 2))
})

test('bad arguments get coded errors', async () => {
  const grammar = await compileGrammar({ grammar: 'root ::= .*' })
  const matcher = grammar.matcher(vocabulary)
  for (const token of [-1, 2.5, NaN, 2 ** 32 + 2, TOKENS.length, '2']) assert.throws(() => matcher.accept(token), invalidArgument)
  assert.throws(() => matcher.rollback(1), invalidArgument)
  assert.throws(() => matcher.mask(new Uint32Array(0)), invalidArgument)
  assert.throws(() => matcher.applyMask(new Float32Array(3)), invalidArgument)
  assert.throws(() => matcher.applyMask(new Float64Array(32)), invalidArgument)
  assert.throws(() => grammar.matcher(TOKENS), invalidArgument)
  assert.equal(grammar.accepts('\ud800'), false)

  await assert.rejects(computeMasks([matcher, matcher], new Uint32Array(3)), invalidArgument)
  await assert.rejects(computeMasks([grammar], new Uint32Array(1)), invalidArgument)
  await assert.rejects(compileGrammar({}), { code: 'ERR_CONSTRAINT_INVALID' })
  await assert.rejects(compileGrammar({ grammar: 'root ::= x' }), { code: 'ERR_CONSTRAINT_INVALID', message: /column 10/ })
  await assert.rejects(loadVocabulary('no-such-file.gguf'), { code: 'ERR_MODEL_NOT_FOUND' })
  for (const [tokens, options] of [[[]], [[1]], [['a'.repeat(1001)]], [['a'], { eos_tokens: [1] }], [['a'], { eos: 0 }]])
    await assert.rejects(loadVocabulary(tokens, options), { code: 'ERR_VOCABULARY_INVALID' })
})

test('a lexer limit is an error on every call, and the grammar stays usable', async () => {
  const grammar = await compileGrammar({ json_schema: { type: 'string', pattern: '^(\\w{1,20}\\s?|\\d+){1,5000}$' } })
  for (let call = 0; call < 2; call++) assert.throws(() => grammar.accepts(`"${'word '.repeat(2000)}"`), { code: 'ERR_CONSTRAINT_TOO_COMPLEX' })
  assert.deepEqual([grammar.accepts('"two words"'), grammar.accepts('"!"')], [true, false])
})
