import type * as wire from '../wire'
import type { OptionsOf } from './options'

export type CacheType = wire.CacheType

export type LoraAdapter = wire.Adapter

/** llama.node's forms of the switch for speculative decoding. Its types and sizes are hints, which Tramline does not need. */
export type Speculative = boolean | string | { enabled?: boolean; type?: string; types?: string[]; [hint: string]: unknown }

/** Accepted for compatibility with llama.node. None of them changes an answer. */
export interface SpeculationHints {
  spec_type?: string | string[]
  spec_draft_n_max?: number
  spec_draft_n_min?: number
  spec_draft_p_min?: number
  spec_draft_p_split?: number
}

export interface LoadHints extends SpeculationHints {
  spec_draft_n_gpu_layers?: number
  spec_draft_cache_type_k?: CacheType
  spec_draft_cache_type_v?: CacheType
  state_cache_max_checkpoints?: number
  kv_unified?: boolean
  swa_full?: boolean
  lib_variant?: string
}

type ImageLimits = OptionsOf<wire.ProjectorOptions, 'path' | 'use_gpu'>

export interface MultimodalOptions extends OptionsOf<wire.ProjectorOptions, 'path'> {
  /** The vision projector's GGUF file. */
  path: string | URL
}

/** `fraction` is of the phase, from 0 to 1. */
export type LoadStatus =
  | { phase: 'download'; fraction: number; file: string; downloaded_bytes: number; total_bytes: number }
  | { phase: 'convert' | 'load'; fraction: number }

/** `percent` is of all phases. */
export type LoadProgressCallback = (percent: number, status: LoadStatus) => void

export type MemoryEstimate = wire.MemoryEstimate

export interface LoadOptions extends OptionsOf<wire.LoadOptions, 'image_directories' | 'model' | 'model_draft' | 'speculative'>, ImageLimits, LoadHints {
  /** The path or `file:` URL of a GGUF file, `hf:owner/repo[:quant]`, or `hf:owner/repo/file.gguf`. */
  model: string | URL
  /** The vision projector's GGUF file. The default is that of the model's `hf:` repository, and false is none. */
  mmproj?: string | URL | false
  /** The directories whose files an image part of a message may name. The default is none. */
  image_directories?: readonly (string | URL)[]
  /** A smaller model with the same vocabulary, to draft with. */
  model_draft?: string | URL
  /** llama.node's other name for `model_draft`. */
  draft_model?: string | URL
  /** llama.node's older form of `flash_attn_type`. */
  flash_attn?: boolean
  lora?: string
  lora_scaled?: number
  /** The default for `embedding`. */
  embd_normalize?: number
  /** False turns speculative decoding off. */
  speculative?: Speculative
  /** Stops the download, conversion or loading. */
  signal?: AbortSignal
}
