// Tiny checkpoints with deterministic weights, as the files of a repository.
export const [WIDTH, HEAD_SIZE] = [256, 64]

const SPECIAL_TOKENS = ['<|endoftext|>', '<|im_start|>', '<|im_end|>']
const CONFIG = {
  architectures: ['LlamaForCausalLM'],
  model_type: 'llama',
  hidden_size: WIDTH,
  intermediate_size: WIDTH,
  num_hidden_layers: 1,
  num_attention_heads: 4,
  num_key_value_heads: 2,
  max_position_embeddings: 256,
  rms_norm_eps: 1e-5,
  tie_word_embeddings: true,
  vocab_size: 264,
}
const SHAPES = {
  'model.embed_tokens.weight': [CONFIG.vocab_size, WIDTH],
  'model.norm.weight': [WIDTH],
  'model.layers.0.input_layernorm.weight': [WIDTH],
  'model.layers.0.post_attention_layernorm.weight': [WIDTH],
  'model.layers.0.self_attn.q_proj.weight': [WIDTH, WIDTH],
  'model.layers.0.self_attn.k_proj.weight': [2 * HEAD_SIZE, WIDTH],
  'model.layers.0.self_attn.v_proj.weight': [2 * HEAD_SIZE, WIDTH],
  'model.layers.0.self_attn.o_proj.weight': [WIDTH, WIDTH],
  'model.layers.0.mlp.gate_proj.weight': [WIDTH, WIDTH],
  'model.layers.0.mlp.up_proj.weight': [WIDTH, WIDTH],
  'model.layers.0.mlp.down_proj.weight': [WIDTH, WIDTH],
}

/** Byte-level BPE spells each byte as a printable character. */
function listByteTokens() {
  const isPrintable = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173)
  let nextCodePoint = 256
  return Array.from({ length: 256 }, (_, byte) => String.fromCodePoint(isPrintable(byte) ? byte : nextCodePoint++))
}

/** The first weight of a row is its number over 256, which every float type holds exactly. */
const getWeight = (index) => (index % WIDTH === 0 ? ((index / WIDTH) % 256) / 256 : (((index * 7919) % 61) - 30) / 256)

function serializeSafetensors(shapes, dtype) {
  const header = {}
  let end = 0
  const tensors = shapes.map(([name, shape]) => {
    const floats = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, index) => getWeight(index))
    const stored = dtype === 'BF16' ? new Uint16Array(floats.buffer).filter((_, index) => index % 2) : floats
    header[name] = { dtype, shape, data_offsets: [end, (end += stored.byteLength)] }
    return Buffer.from(stored.buffer)
  })
  const json = Buffer.from(JSON.stringify(header))
  return Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(json.length)).buffer), json, ...tensors])
}

/** `config`, `tokenizer` and `shapes` override the defaults. */
export function createCheckpoint({ config, tokenizer, shapes, dtype = 'BF16', sharded = false } = {}) {
  const tokens = [...SPECIAL_TOKENS, ...listByteTokens(), 'ab']
  const tensors = Object.entries({ ...SHAPES, ...shapes }).filter(([, shape]) => shape)
  const shards = sharded ? { 'a.safetensors': tensors.slice(5), 'b.safetensors': tensors.slice(0, 5) } : { 'model.safetensors': tensors }
  const weight_map = Object.fromEntries(Object.entries(shards).flatMap(([file, shardTensors]) => shardTensors.map(([name]) => [name, file])))
  return {
    'config.json': JSON.stringify({ ...CONFIG, ...config }),
    'tokenizer.json': JSON.stringify({
      added_tokens: SPECIAL_TOKENS.map((content, id) => ({ id, content, special: true })),
      pre_tokenizer: { type: 'ByteLevel', add_prefix_space: false },
      model: { type: 'BPE', vocab: Object.fromEntries(tokens.map((token, id) => [token, id])), merges: [['a', 'b']] },
      ...tokenizer,
    }),
    'tokenizer_config.json': JSON.stringify({ eos_token: '<|im_end|>', chat_template: '{{ messages[0].content }}' }),
    ...(sharded && { 'model.safetensors.index.json': JSON.stringify({ weight_map }) }),
    ...Object.fromEntries(Object.entries(shards).map(([file, shardTensors]) => [file, serializeSafetensors(shardTensors, dtype)])),
  }
}

export function createBertCheckpoint() {
  const specialTokens = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]']
  const createShapes = (prefix, shape, names) => names.flatMap((name) => [[`${prefix}.${name}.weight`, shape], [`${prefix}.${name}.bias`, [WIDTH]]])
  const shapes = [
    ...[['word', 6], ['position', 256], ['token_type', 2]].map(([name, rowCount]) => [`embeddings.${name}_embeddings.weight`, [rowCount, WIDTH]]),
    ...createShapes('embeddings', [WIDTH], ['LayerNorm']),
    ...createShapes('encoder.layer.0', [WIDTH], ['attention.output.LayerNorm', 'output.LayerNorm']),
    ...createShapes('encoder.layer.0', [WIDTH, WIDTH], ['attention.output.dense', 'intermediate.dense', 'output.dense']),
    ...createShapes('encoder.layer.0.attention.self', [WIDTH, WIDTH], ['query', 'key', 'value']),
  ]
  const { num_key_value_heads: _heads, rms_norm_eps: layer_norm_eps, ...sizes } = CONFIG
  return {
    'config.json': JSON.stringify({ ...sizes, architectures: ['BertModel'], model_type: 'bert', vocab_size: 6, type_vocab_size: 2, layer_norm_eps }),
    'tokenizer.json': JSON.stringify({
      added_tokens: specialTokens.map((content, id) => ({ id, content, special: true })),
      normalizer: { type: 'BertNormalizer', clean_text: true, handle_chinese_chars: true, lowercase: true },
      pre_tokenizer: { type: 'BertPreTokenizer' },
      model: { type: 'WordPiece', continuing_subword_prefix: '##', vocab: { a: 5 } },
    }),
    'model.safetensors': serializeSafetensors(shapes, 'F32'),
  }
}
