import assert from 'node:assert/strict'
import { test } from 'node:test'
import { createBertCheckpoint, createCheckpoint, HEAD_SIZE, WIDTH } from './support/checkpoint.mjs'
import { readGguf } from './support/gguf.mjs'
import { convertCheckpoint, startHub, assertGenerates } from './support/mock-hub.mjs'
import { loadTestModel } from './support/model.mjs'

const TYPES = { f32: 0, f16: 1, q8_0: 8, q4_k: 12, q6_k: 14 }

test('safetensors are converted once, to q8_0 by default', async (t) => {
  const hub = await startHub(t, { 'test/tiny': { ...createCheckpoint(), 'pytorch_model.bin': 'unused' } })
  await assertGenerates('hf:test/tiny')
  await assertGenerates('hf:test/tiny:Q8_0')
  assert.deepEqual(hub.downloads.toSorted(), ['config.json', 'model.safetensors', 'tokenizer.json', 'tokenizer_config.json'])
  assert.equal(hub.listCached('.gguf').length, 1)
  assert.equal(hub.listCached('tiny-q8_0.gguf').length, 1)
})

test('each quantization writes its own types', async (t) => {
  for (const [quant, matrices] of [['q8_0', ['q8_0']], ['f16', ['f16']], ['q4_k_m', ['q4_k', 'q6_k']]]) {
    const { tensors } = readGguf(await convertCheckpoint(t, createCheckpoint(), quant))
    const types = new Set(Object.values(tensors).map(({ type }) => type))
    assert.deepEqual(types, new Set(['f32', ...matrices].map((name) => TYPES[name])), quant)
  }
})

test('shards and f32 weights give the same file as one bf16 file', async (t) => {
  const plain = await convertCheckpoint(t, createCheckpoint())
  assert.ok(plain.equals(await convertCheckpoint(t, createCheckpoint({ sharded: true, dtype: 'F32' }))))
})

test('the two halves of each query and key head are interleaved', async (t) => {
  const { tensors } = readGguf(await convertCheckpoint(t, createCheckpoint(), 'f16'))
  const getFirstWeight = (name, row) => tensors[`blk.0.${name}.weight`].data.readUInt16LE(row * WIDTH * 2)
  const half = HEAD_SIZE / 2
  for (const [row, stored] of [[1, half], [2, 1], [3, half + 1], [HEAD_SIZE + 1, HEAD_SIZE + half]]) {
    assert.equal(getFirstWeight('attn_q', row), getFirstWeight('attn_v', stored))
    assert.equal(getFirstWeight('attn_k', row), getFirstWeight('attn_v', stored))
  }
})

test("Llama 3's rope scaling, output layer, end tokens and BOS are carried over", async (t) => {
  const rope_scaling = { rope_type: 'llama3', factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192 }
  const files = createCheckpoint({
    config: { rope_scaling, rope_theta: 500000, tie_word_embeddings: false, eos_token_id: [0, 2] },
    tokenizer: { post_processor: { type: 'Sequence', processors: [{ single: [{ SpecialToken: {} }, { Sequence: {} }] }] } },
    shapes: { 'lm_head.weight': [264, WIDTH] },
  })
  const { metadata, tensors } = readGguf(await convertCheckpoint(t, { ...files, 'chat_template.jinja': '\ufeffnewer' }))
  assert.deepEqual(tensors['output.weight'].shape, [WIDTH, 264])
  const divisors = [14, 16, 18].map((index) => tensors['rope_freqs.weight'].data.readFloatLE(4 * index).toFixed(2))
  assert.deepEqual(divisors, ['1.00', '2.69', '8.00'])
  assert.deepEqual(
    ['ggml.eos_token_id', 'ggml.eot_token_id', 'ggml.add_bos_token', 'chat_template'].map((key) => metadata[`tokenizer.${key}`]),
    [2, 0, 1, 'newer'],
  )
})

test('SmolLM3 converts to its own architecture', async (t) => {
  const config = { model_type: 'smollm3', architectures: ['SmolLM3ForCausalLM'], no_rope_layers: [1], layer_types: ['full_attention'], rope_theta: 5e6 }
  const { metadata } = readGguf(await convertCheckpoint(t, createCheckpoint({ config })))
  assert.deepEqual([metadata['general.architecture'], metadata['smollm3.rope.freq_base']], ['smollm3', 5e6])
})

test("an embedder's pooling comes from its repository, and an unknown module is refused", async (t) => {
  const createModules = (...names) => JSON.stringify(names.map((name) => ({ type: `sentence_transformers.models.${name}` })))
  const loadEmbedder = async (modules, pooling) => {
    await startHub(t, { 'test/bert': { ...createBertCheckpoint(), 'modules.json': modules, '1_Pooling/config.json': JSON.stringify(pooling) } })
    return loadTestModel(t, { model: 'hf:test/bert' })
  }
  const modules = createModules('Transformer', 'Pooling')
  for (const [pooling, expected] of [[{ pooling_mode_cls_token: true, pooling_mode_mean_tokens: false }, '2'], [{ pooling_mode: 'mean' }, '1']])
    assert.equal((await loadEmbedder(modules, pooling)).getModelInfo().metadata['bert.pooling_type'], expected)
  await assert.rejects(loadEmbedder(modules, { pooling_mode_max_tokens: true }), { code: 'ERR_MODEL_UNSUPPORTED', message: /max_tokens/ })
  await assert.rejects(loadEmbedder(createModules('Transformer', 'Pooling', 'Dense'), {}), { code: 'ERR_MODEL_UNSUPPORTED', message: /Dense/ })
})

test('what cannot be converted is refused before the weights are downloaded', async (t) => {
  const cases = [
    [{ config: { model_type: 'gpt2' } }, 'ERR_MODEL_UNSUPPORTED', /architecture is "gpt2"/],
    [{ config: { architectures: ['LlamaForSequenceClassification'] } }, 'ERR_MODEL_UNSUPPORTED', /LlamaForSequenceClassification/],
    [{ config: { rope_scaling: { type: 'yarn', factor: 4 } } }, 'ERR_MODEL_UNSUPPORTED', /rope_scaling/],
    [{ config: { model_type: 'smollm3', architectures: undefined, no_rope_layers: [0] } }, 'ERR_MODEL_UNSUPPORTED', /no_rope_layers/],
    [{ config: { model_type: 'bert', type_vocab_size: 2, architectures: ['BertForTokenClassification'] } }, 'ERR_MODEL_UNSUPPORTED', /BertForToken/],
    [{ config: { hidden_act: 'gelu' } }, 'ERR_MODEL_UNSUPPORTED', /hidden_act/],
    [{ config: { sliding_window: 128 } }, 'ERR_MODEL_UNSUPPORTED', /sliding_window/],
    [{ config: { num_attention_heads: 0 } }, 'ERR_MODEL_INVALID', /sizes/],
    [{ config: { vocab_size: 100 } }, 'ERR_MODEL_INVALID', /vocab_size/],
    [{ tokenizer: { pre_tokenizer: { type: 'Whitespace' } } }, 'ERR_MODEL_UNSUPPORTED', /pre-tokenizer is unknown/],
    [{ tokenizer: { normalizer: { type: 'Lowercase' } } }, 'ERR_MODEL_UNSUPPORTED', /byte-level BPE/],
    [{}, 'ERR_INVALID_OPTION', /q9_9; choose one of .*q4_k_m/, 'q9_9'],
  ]
  for (const [changes, code, message, quant = 'q8_0'] of cases) {
    const hub = await startHub(t, { 'test/tiny': createCheckpoint(changes) })
    await assert.rejects(assertGenerates(`hf:test/tiny:${quant}`), { code, message })
    assert.ok(!hub.downloads.includes('model.safetensors'))
  }
})

test('weights that do not fit the config are refused and leave no file', async (t) => {
  const whole = createCheckpoint()
  const cases = [
    [createCheckpoint({ shapes: { 'model.norm.weight': undefined } }), /no tensor model.norm.weight/],
    [createCheckpoint({ shapes: { 'model.norm.weight': [8] } }), /of shape \[256\]/],
    [createCheckpoint({ shapes: { 'model.layers.0.self_attn.q_proj.bias': [WIDTH] } }), /q_proj.bias is not part/],
    [createCheckpoint({ dtype: 'I32' }), /stored as I32/],
    [{ ...whole, 'model.safetensors': whole['model.safetensors'].subarray(0, -2) }, /its size/],
    [{ ...whole, 'model.safetensors': Buffer.from(whole['model.safetensors']).fill(0xff, 10_000, 10_004) }, /not a finite number/],
    [{ ...whole, 'model.safetensors.index.json': '{"weight_map":{"a":"../model.safetensors"}}' }, /not a file in the same directory/],
  ]
  for (const [files, message] of cases) {
    const hub = await startHub(t, { 'test/tiny': files })
    await assert.rejects(assertGenerates('hf:test/tiny'), { code: /^ERR_MODEL_/, message })
    assert.deepEqual([...hub.listCached('.gguf'), ...hub.listCached('.partial')], [])
  }
})
