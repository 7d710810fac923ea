export interface TemplateAbilities {
  tools: boolean
  toolCalls: boolean
  systemRole: boolean
  parallelToolCalls: boolean
}

export interface ModelInfo {
  desc: string
  nEmbd: number
  nParams: number
  /** Of the weights, in bytes. */
  size: number
  is_recurrent: boolean
  is_hybrid: boolean
  chatTemplates: {
    llamaChat: boolean
    jinja: { default: boolean; defaultCaps?: TemplateAbilities; toolUse: boolean; toolUseCaps?: TemplateAbilities }
  }
  metadata: Record<string, string>
  isChatTemplateSupported: boolean
}

export interface GGUFModelInfo {
  version: number
  alignment: number
  data_offset: number
  [key: string]: string | number
}

export interface BackendDeviceInfo {
  backend: string
  type: string
  deviceName: string
  maxMemorySize: number
}

export interface Device {
  type: 'cpu' | 'gpu'
  /** The GPUs that hold the model, by name. */
  gpus: string[]
  reason: string
  /** The binary in use, such as `avx2` or `cuda`. */
  build: string
  /** The instruction set of our CPU kernels, or null if llama.cpp does all the arithmetic. */
  kernels: string | null
}

export interface TokenizeResult {
  /** -1 stands for an image's embedding. */
  tokens: Int32Array
  has_media: boolean
  bitmap_hashes: string[]
  chunk_pos: number[]
  chunk_pos_media: number[]
}

export interface EmbeddingOptions {
  /** -1 is none, 0 the range of 16-bit integers, and any other the order of the norm. */
  embd_normalize?: number
  signal?: AbortSignal
}

export interface RerankOptions {
  /** Only -1, which is none: a score is a single number. */
  normalize?: number
  signal?: AbortSignal
}

export interface RerankResult {
  score: number
  index: number
  document: string
}

/** Times are in seconds, and speeds in tokens a second. */
export interface BenchResult {
  nKvMax: number
  nBatch: number
  nUBatch: number
  flashAttn: number
  isPpShared: boolean
  nGpuLayers: number
  nThreads: number
  nThreadsBatch: number
  pp: number
  tg: number
  pl: number
  nKv: number
  tPp: number
  speedPp: number
  tTg: number
  speedTg: number
  t: number
  speed: number
}

export interface RequestStatus {
  request_id: number
  type: 'completion' | 'embedding' | 'rerank'
  state: 'queued' | 'processing_prompt' | 'generating'
  prompt_length: number
  tokens_generated: number
  prompt_ms: number
  generation_ms: number
  tokens_per_second: number
}

export interface ParallelStatus {
  n_parallel: number
  active_slots: number
  queued_requests: number
  requests: RequestStatus[]
}

export type EmbeddingResult = { embedding: Float32Array }
