import assert from 'node:assert/strict'
import { test } from 'node:test'
import { loadTestModel, useSharedModel } from './support/model.mjs'
import { createEncoder, writeModel } from './support/tiny.mjs'

const shared = useSharedModel()
const computeDotProduct = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0)
const assertNear = (actual, expected, tolerance = 1e-4) => assert.ok(Math.abs(actual - expected) <= tolerance, `${actual} is not within ${tolerance} of ${expected}`)

test('similar texts have a higher cosine similarity, and embedding preserves the prefix cache', async () => {
  const request = { prompt: 'The capital of France is', n_predict: 1 }
  await shared.llm.completion(request)
  const texts = ['The kitten chased a mouse.', 'A cat hunted the rat.', 'Interest rates rose in March.']
  const [kitten, cat, rates] = await Promise.all(texts.map(async (text) => (await shared.llm.embedding(text)).embedding))
  assert.ok(kitten instanceof Float32Array && computeDotProduct(kitten, cat) > computeDotProduct(kitten, rates))
  assert.equal((await shared.llm.completion(request)).tokens_cached, 4)
})

test('aborting an embedding that has just finished does not abort the next', async () => {
  for (let iteration = 0; iteration < 5; iteration++) {
    const first = shared.llm.embedding('a', { signal: AbortSignal.timeout(25) }).catch((error) => assert.equal(error.code, 'ERR_ABORTED'))
    await Promise.all([first, shared.llm.embedding(' the sea'.repeat(100))])
  }
})

test('each embd_normalize mode scales to its norm', async () => {
  const embed = async (embd_normalize) => (await shared.llm.embedding('a cat', { embd_normalize })).embedding
  const [raw, euclidean, taxicab, integers] = await Promise.all([-1, undefined, 1, 0].map(embed))
  assertNear(euclidean[0], raw[0] / Math.sqrt(computeDotProduct(raw, raw)))
  assertNear(computeDotProduct(taxicab, taxicab.map(Math.sign)), 1)
  assertNear(Math.max(...integers.map(Math.abs)), 32760, 0.01)
})

test('a long text is pooled across forward passes', async (t) => {
  const [prefix, suffix] = [' the sea'.repeat(96), ' and a hill'.repeat(150)]
  const embed = async (llm, text) => (await llm.embedding(text)).embedding
  const [first, last] = [await loadTestModel(t, { pooling_type: 'cls' }), await loadTestModel(t, { pooling_type: 'last' })]
  assert.deepEqual(await embed(first, prefix + suffix), await embed(first, ' the'))
  const [fullEmbedding, prefixEmbedding] = [await embed(last, prefix + suffix), await embed(last, prefix)]
  assert.ok(computeDotProduct(fullEmbedding, await embed(last, suffix)) > computeDotProduct(fullEmbedding, prefixEmbedding))
  await assert.rejects(embed(last, suffix.repeat(5)), { code: 'ERR_PROMPT_TOO_LONG', message: /2250.*2048/ })
})

test('an encoder embeds and ranks, and rejects a completion', async (t) => {
  const model = writeModel(t, createEncoder())
  const embedder = await loadTestModel(t, { model })
  const reference = await loadTestModel(t, { model, embedding: true, no_extra_bufts: true })
  const embed = async (llm, text) => (await llm.embedding(text)).embedding
  assertNear(computeDotProduct(await embed(embedder, 'a b c'), await embed(reference, 'a b c')), 1)
  assert.ok(computeDotProduct(await embed(embedder, 'a b c'), await embed(embedder, 'x y z')) < 0.999)
  await assert.rejects(embedder.completion({ prompt: 'a' }), { code: 'ERR_MODEL_UNSUPPORTED' })
  await assert.rejects(embedder.rerank('a', ['b']), { code: 'ERR_MODEL_UNSUPPORTED', message: /pooling_type/ })

  const ranker = await loadTestModel(t, { model, embedding: true, pooling_type: 'rank' })
  const documents = ['b c', 'x y z', 'q', 'b c']
  const ranked = await ranker.rerank('a', documents)
  assert.deepEqual(ranked.map(({ document }) => document), ranked.map(({ index }) => documents[index]))
  assert.ok(ranked.every(({ score }, rankIndex) => rankIndex === 0 || score <= ranked[rankIndex - 1].score))
  assert.equal(new Set(ranked.map(({ score }) => score)).size, 3)
  assert.deepEqual(await ranker.rerank('a', []), [])
})

test('a list gives the embeddings of its texts in order, on a decoder too', async () => {
  const texts = ['a cat', ' the sea'.repeat(150), 'a dog', ...Array.from({ length: 40 }, (_, index) => `number ${index}`)]
  const results = await shared.llm.embedding(texts)
  assert.equal(results.length, texts.length)
  for (const index of [0, 1, 2, 3, 42]) assertNear(computeDotProduct(results[index].embedding, (await shared.llm.embedding(texts[index])).embedding), 1, 1e-6)
  assert.deepEqual(await shared.llm.embedding([]), [])
  await assert.rejects(shared.llm.embedding(['a', '']), { code: 'ERR_PROMPT_EMPTY', message: /index 1/ })
  await assert.rejects(shared.llm.embedding(['a', 1]), { code: 'ERR_INVALID_ARGUMENT' })
})

test("a WordPiece text ends with SEP, whatever the model's EOS is", async (t) => {
  const embed = async (encoder) => (await (await loadTestModel(t, { model: writeModel(t, encoder) })).embedding('a b')).embedding
  const encoder = createEncoder()
  assert.deepEqual(await embed({ ...encoder, metadata: { ...encoder.metadata, 'tokenizer.ggml.eos_token_id': 4 } }), await embed(encoder))
})

// The expected values in the next two tests are those of sentence-transformers 6.4.
test('an embedder loads by name, with the tokens and vectors of the reference', async (t) => {
  const llm = await loadTestModel(t, { model: 'hf:sentence-transformers/all-MiniLM-L6-v2' })
  const [, { embedding }] = await llm.embedding(['Interest rates rose.', 'The kitten chased a mouse.'])
  for (const [index, expected] of [-0.00347, 0.02596, 0.05593, -0.02011].entries()) assertNear(embedding[index], expected, 5e-4)
  const cases = [
    ['한국어', [1469, 30006, 30021, 29991, 30014, 30020, 29999, 30008]],
    ['हिन्दी में', [1339, 29877, 29863, 29861, 29878, 1331]],
    [`${'x'.repeat(120)} ÉN\u200bD`, [100, 2203]],
  ]
  for (const [text, expected] of cases) assert.deepEqual([...(await llm.tokenize(text)).tokens], expected)
  await assert.rejects(llm.rerank('a', ['b']), { code: 'ERR_MODEL_UNSUPPORTED', message: /no classifier head/ })
  await assert.rejects(shared.llm.rerank('a', ['b']), { code: 'ERR_MODEL_UNSUPPORTED', message: /no classifier head/ })
  await assert.rejects((await loadTestModel(t, { pooling_type: 'rank' })).rerank('a', ['b']), { code: 'ERR_MODEL_UNSUPPORTED' })
})

test('a cross-encoder loads by name, with the scores of the reference', async (t) => {
  const llm = await loadTestModel(t, { model: 'hf:cross-encoder/ms-marco-MiniLM-L6-v2' })
  const documents = ['Berlin is well known for its museums.', 'Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.']
  const ranked = await llm.rerank('How many people live in Berlin?', documents)
  assert.deepEqual(ranked.map(({ index }) => index), [1, 0])
  for (const [index, expected] of [8.8459, -4.3201].entries()) assertNear(ranked[index].score, expected, 0.01)
})
