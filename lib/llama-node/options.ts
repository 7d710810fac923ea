// Normalizes llama.node's options: its alternative spellings, its tuning hints, and the features that are unsupported.
import { TramlineError } from '../errors'
import type { CompletionHints, CompletionOptions, LoadHints, LoadOptions, SpeculationHints, Speculative } from '../types'

const SPECULATION_HINTS: (keyof SpeculationHints)[] = [
  'spec_type', 'spec_draft_n_max', 'spec_draft_n_min', 'spec_draft_p_min', 'spec_draft_p_split',
]
const COMPLETION_HINTS: (keyof CompletionHints)[] = [...SPECULATION_HINTS, 'chat_format', 'generation_prompt']
const LOAD_HINTS: (keyof LoadHints)[] = [
  ...SPECULATION_HINTS, 'spec_draft_n_gpu_layers', 'spec_draft_cache_type_k', 'spec_draft_cache_type_v',
  'state_cache_max_checkpoints', 'kv_unified', 'swa_full', 'lib_variant',
]

const omitKeys = <T extends object>(options: T, keys: readonly string[]): T =>
  Object.fromEntries(Object.entries(options).filter(([key]) => !keys.includes(key))) as T

export const createMediaError = (name: string) =>
  new TramlineError('ERR_UNSUPPORTED', `${name} is not supported: Tramline reads text and images, and writes text`)

/** A value of the wrong type is left for Rust to refuse. */
function normalizeSpeculative(value: Speculative | undefined): Speculative | undefined {
  if (value === 'none' || value === 'mtp' || value === 'draft-mtp') return value !== 'none'
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value
  return value.enabled ?? value.type !== 'none'
}

export function normalizeLoadOptions(options: LoadOptions): LoadOptions {
  const { draft_model, flash_attn, lora, lora_scaled, lora_list = [], speculative, ...rest } = omitKeys(options, LOAD_HINTS)
  const draft = (speculative as { draft?: Record<string, string | undefined> } | undefined)?.draft
  const flashType = typeof flash_attn === 'boolean' ? (flash_attn ? 'on' : 'off') : flash_attn
  return {
    ...rest,
    model_draft: rest.model_draft ?? draft_model ?? draft?.model ?? draft?.path ?? draft?.model_draft ?? draft?.draft_model,
    flash_attn_type: rest.flash_attn_type ?? flashType,
    lora_list: lora && Array.isArray(lora_list) ? [{ path: lora, scaled: lora_scaled }, ...lora_list] : lora_list,
    speculative: normalizeSpeculative(speculative),
  }
}

export function normalizeCompletionOptions<Output>(options: CompletionOptions<Output>): CompletionOptions<Output> {
  const { max_length, speculative, ...rest } = omitKeys(options, COMPLETION_HINTS)
  return { ...rest, max_tokens: rest.max_tokens ?? max_length, speculative: normalizeSpeculative(speculative) }
}
