import assert from 'node:assert/strict'
import { test } from 'node:test'
import { compileGrammar, createSampler, loadVocabulary } from 'tramline'

const sampleTokens = (sampler, logits, count = 20) => Array.from({ length: count }, () => sampler.sample(logits))

test('a sampler keeps a history, is reproducible after a reset and does not modify the logits', () => {
  const logits = Float32Array.of(3, 2, 1, -Infinity)
  const penalized = createSampler({ temperature: 0, penalty_present: 10 })
  penalized.accept([1])
  assert.deepEqual(sampleTokens(penalized, logits, 3), [0, 2, 0])
  assert.deepEqual([...logits], [3, 2, 1, -Infinity])

  const sampler = createSampler({ seed: 7, temperature: 2 })
  const first = sampleTokens(sampler, logits)
  sampler.reset()
  assert.deepEqual([sampleTokens(sampler, logits), new Set(first).size], [first, 3])
})

test('a sampler samples from logits masked by a matcher', async () => {
  const vocabulary = await loadVocabulary([...'abc123'])
  const matcher = (await compileGrammar({ regex: '[a-c]{3}[1-3]' })).matcher(vocabulary)
  const sampler = createSampler({ vocabulary, dry_multiplier: 1 })
  let text = ''
  while (!matcher.isComplete()) {
    const logits = new Float32Array(vocabulary.size)
    matcher.applyMask(logits)
    const token = sampler.sample(logits)
    matcher.accept(token)
    text += Buffer.from(vocabulary.bytes(token))
  }
  assert.match(text, /^[a-c]{3}[1-3]$/)
})

test('classifier-free guidance extrapolates away from the negative logits', () => {
  const [logits, negative] = [Float32Array.of(2, 1), Float32Array.of(2, 0)]
  assert.deepEqual([1.5, 2.5].map((cfg_scale) => createSampler({ temperature: 0, cfg_scale }).sample(logits, negative)), [0, 1])
})

test('invalid input throws errors with codes', () => {
  assert.throws(() => createSampler({ top_kk: 1 }), { code: 'ERR_INVALID_OPTION', message: /top_kk/ })
  assert.throws(() => createSampler({ ignore_eos: true }), { code: 'ERR_INVALID_OPTION', message: /vocabulary/ })
  assert.throws(() => createSampler().sample([1]), { code: 'ERR_INVALID_ARGUMENT' })
  assert.throws(() => createSampler({ cfg_scale: 2 }).sample(Float32Array.of(1)), { code: 'ERR_INVALID_ARGUMENT' })
  assert.throws(() => createSampler({ logit_bias: [[5, 1]] }).sample(Float32Array.of(1)), { code: 'ERR_INVALID_OPTION' })
  for (const logits of [[], [NaN, -Infinity]]) assert.throws(() => createSampler().sample(Float32Array.from(logits)), { code: 'ERR_NO_CANDIDATE' })
})
