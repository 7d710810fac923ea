// Small GGUF files with random weights.
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { writeGguf } from './gguf.mjs'
import { createTemporaryDirectory } from './model.mjs'
import { createRandom } from './random.mjs'

const EMBEDDING_LENGTH = 32
const LETTERS = [...'abcdefghijklmnopqrstuvwxyz']

export function serializeModel({ metadata, shapes, isQuantized }, weightScale = 0.3) {
  const { nextSigned } = createRandom(1)
  // A slow decay, so that a wrong recurrent state changes the logits many tokens later.
  const getWeight = (name) => (name.endsWith('norm.weight') ? 1 : name.endsWith('ssm_a') ? -0.1 : weightScale * nextSigned())
  return writeGguf(metadata, shapes, getWeight, isQuantized)
}

export function writeModel(t, model, weightScale) {
  const path = join(createTemporaryDirectory(t), 'tiny.gguf')
  writeFileSync(path, serializeModel(model, weightScale))
  return path
}

const prefixKeys = (prefix, object) => Object.fromEntries(Object.entries(object).map(([key, value]) => [prefix + key, value]))
const HYPERPARAMETERS = { block_count: 1, context_length: 64, embedding_length: EMBEDDING_LENGTH, feed_forward_length: EMBEDDING_LENGTH, 'attention.head_count': 2 }
const createMatrixShapes = (...names) => Object.fromEntries(names.map((name) => [`${name}.weight`, [EMBEDDING_LENGTH, EMBEDDING_LENGTH]]))
const createVectorShapes = (...names) => Object.fromEntries(names.map((name) => [name, [EMBEDDING_LENGTH]]))
const BLOCK_MATRICES = ['attn_q', 'attn_k', 'attn_v', 'attn_output', 'ffn_up', 'ffn_down']

/** A BERT with a classification head for reranking. */
export function createEncoder() {
  const tokens = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', ...LETTERS.map((letter) => `▁${letter}`)]
  const specialTokenIds = { padding_token_id: 0, unknown_token_id: 1, bos_token_id: 2, seperator_token_id: 3, mask_token_id: 4 }
  const createNormShapes = (...names) => createVectorShapes(...names.flatMap((name) => [`${name}.weight`, `${name}.bias`]))
  return {
    metadata: {
      'general.architecture': 'bert',
      ...prefixKeys('bert.', { ...HYPERPARAMETERS, 'attention.layer_norm_epsilon': 1e-5, 'attention.causal': false, pooling_type: 1 }),
      ...prefixKeys('tokenizer.ggml.', { model: 'bert', tokens, token_type: tokens.map((_, id) => (id < 5 ? 3 : 1)), token_type_count: 2, ...specialTokenIds }),
    },
    shapes: {
      'token_embd.weight': [EMBEDDING_LENGTH, tokens.length], 'token_types.weight': [EMBEDDING_LENGTH, 2], 'position_embd.weight': [EMBEDDING_LENGTH, 64],
      'cls.output.weight': [EMBEDDING_LENGTH, 1], ...createNormShapes('token_embd_norm'),
      ...prefixKeys('blk.0.', { ...createMatrixShapes(...BLOCK_MATRICES), ...createNormShapes('attn_output_norm', 'layer_output_norm') }),
    },
  }
}

export function createDecoder() {
  const bytes = Array.from({ length: 256 }, (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, '0')}>`)
  const tokens = ['<unk>', '<s>', '</s>', ...bytes, '▁', ...LETTERS]
  const token_type = tokens.map((_, id) => (id < 3 ? 3 : id < 259 ? 6 : 1))
  return {
    metadata: {
      'general.architecture': 'llama',
      ...prefixKeys('llama.', { ...HYPERPARAMETERS, 'attention.head_count_kv': 2, 'attention.layer_norm_rms_epsilon': 1e-5, 'rope.dimension_count': 16 }),
      ...prefixKeys('tokenizer.ggml.', { model: 'llama', tokens, token_type, unknown_token_id: 0, bos_token_id: 1, eos_token_id: 2 }),
      'tokenizer.chat_template': '{{ bos_token }}{{ messages[0].content }}',
    },
    shapes: {
      'token_embd.weight': [EMBEDDING_LENGTH, tokens.length], ...createVectorShapes('output_norm.weight'),
      ...prefixKeys('blk.0.', { ...createMatrixShapes(...BLOCK_MATRICES, 'ffn_gate'), ...createVectorShapes('attn_norm.weight', 'ffn_norm.weight') }),
    },
  }
}

/** A Qwen3.5 in Q8_0 with two layers. The first is a gated delta-net if `isHybrid`; otherwise the model is a dense Qwen3. */
export function createChatModel(isHybrid) {
  const [architecture, width, decoder] = [isHybrid ? 'qwen35' : 'qwen3', 128, createDecoder()]
  const square = [width, width]
  const feedForward = { 'attn_norm.weight': [width], [isHybrid ? 'post_attention_norm.weight' : 'ffn_norm.weight']: [width], 'ffn_gate.weight': square, 'ffn_up.weight': square, 'ffn_down.weight': square }
  const attention = {
    'attn_q.weight': [width, isHybrid ? 2 * width : width], 'attn_k.weight': [width, 64], 'attn_v.weight': [width, 64], 'attn_output.weight': square,
    'attn_q_norm.weight': [64], 'attn_k_norm.weight': [64],
  }
  const deltaNet = {
    'attn_qkv.weight': [width, 256], 'attn_gate.weight': square, 'ssm_conv1d.weight': [4, 256], 'ssm_dt.bias': [2], ssm_a: [2],
    'ssm_beta.weight': [width, 2], 'ssm_alpha.weight': [width, 2], 'ssm_norm.weight': [64], 'ssm_out.weight': square,
  }
  const hybridMetadata = {
    ...prefixKeys('ssm.', { inner_size: width, state_size: 64, time_step_rank: 2, conv_kernel: 4, group_count: 1 }),
    full_attention_interval: 2, 'rope.dimension_sections': [11, 11, 10, 0],
  }
  return {
    isQuantized: true,
    metadata: {
      ...Object.fromEntries(Object.entries(decoder.metadata).filter(([key]) => key.startsWith('tokenizer.'))),
      'general.architecture': architecture,
      'tokenizer.chat_template': '{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}assistant: ',
      ...prefixKeys(`${architecture}.`, {
        block_count: 2, context_length: 4096, embedding_length: width, feed_forward_length: width, ...(isHybrid && hybridMetadata),
        ...prefixKeys('attention.', { head_count: 2, head_count_kv: 1, key_length: 64, value_length: 64, layer_norm_rms_epsilon: 1e-5 }),
      }),
    },
    shapes: {
      'token_embd.weight': [width, decoder.shapes['token_embd.weight'][1]], 'output_norm.weight': [width],
      ...prefixKeys('blk.0.', { ...feedForward, ...(isHybrid ? deltaNet : attention) }),
      ...prefixKeys('blk.1.', { ...feedForward, ...attention }),
    },
  }
}

/** A rank-4 LoRA adapter for one matrix of a Llama with the given `embeddingLength`. */
export const createLoraAdapter = (embeddingLength) => ({
  metadata: { 'general.type': 'adapter', 'general.architecture': 'llama', 'adapter.type': 'lora' },
  shapes: { 'blk.0.attn_output.weight.lora_a': [embeddingLength, 4], 'blk.0.attn_output.weight.lora_b': [4, embeddingLength] },
})
