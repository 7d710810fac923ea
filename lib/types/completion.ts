import type { ConstraintOptions } from '../constraint'
import type { Grammar } from '../grammar'
import type * as wire from '../wire'
import type { ChatMessage, ChatOptions, ImageInput, ToolCall } from './chat'
import type { SpeculationHints, Speculative } from './load'
import type { OptionsOf } from './options'

export interface SamplingOptions extends OptionsOf<wire.SamplingOptions, 'logit_bias'> {
  /** Pairs of a token and its bias. `false` or `-Infinity` bans the token. */
  logit_bias?: readonly (readonly (number | false)[])[]
}

type StatePathOption = Extract<keyof wire.StateFiles, `${string}_path`>

/** Sessions to load before a completion and to save after it. The sizes count tokens from the start. */
export interface StateFileOptions extends OptionsOf<wire.StateFiles, StatePathOption>, Partial<Record<StatePathOption, string | URL>> {}

type UngroupedOptions = OptionsOf<wire.CompletionRequest, keyof typeof wire.OPTION_GROUPS | 'extraction' | 'media_paths' | 'messages' | 'speculative' | 'stream'>

export interface CompletionHints extends SpeculationHints {
  chat_format?: number
  generation_prompt?: string
}

export interface CompletionOptions<Output = unknown>
  extends UngroupedOptions, Omit<ConstraintOptions<Output>, 'grammar'>, SamplingOptions, ChatOptions, StateFileOptions, CompletionHints {
  messages?: readonly ChatMessage[]
  /** GBNF text, or any compiled constraint. */
  grammar?: string | Grammar<Output>
  /** The same as `n_predict`. */
  max_length?: number
  speculative?: Speculative
  /** Images, for the prompt's `<__media__>` markers or for the last user message. */
  media_paths?: ImageInput | readonly ImageInput[]
  /** Ends the completion, which then resolves with the text so far. */
  signal?: AbortSignal
}

export type FinishReason = wire.FinishReason

export interface Timings {
  prompt_n: number
  prompt_ms: number
  prompt_per_token_ms: number
  prompt_per_second: number
  predicted_n: number
  predicted_ms: number
  predicted_per_token_ms: number
  predicted_per_second: number
}

/** An output token, and the most probable tokens at its position. */
export interface CompletionProbability {
  id: number
  content: string
  probs: { id: number; tok_str: string; prob: number }[]
}

/** A reply's parts. Those that are empty are left out. */
export interface ReplyParts {
  /** The answer alone, from the prefill on. */
  content: string
  reasoning_content?: string
  tool_calls?: Required<ToolCall>[]
  completion_probabilities?: CompletionProbability[]
}

export interface CompletionResult<Output = unknown> extends ReplyParts {
  /** The raw output. */
  text: string
  /** The parsed and validated content, under a JSON constraint when `complete` is true. */
  object?: Output
  finish_reason: FinishReason
  /** False when the text was cut short. */
  complete: boolean
  tokens_predicted: number
  /** The prompt's tokens, cached or not. */
  tokens_evaluated: number
  /** The prompt's tokens that were reused. */
  tokens_cached: number
  draft_tokens: number
  draft_tokens_accepted: number
  /** The forward passes that tokens were sampled from. */
  passes: number
  /** Whether a context shift dropped tokens. */
  truncated: boolean
  context_full: boolean
  interrupted: boolean
  stopped_eos: boolean
  stopped_words: boolean
  stopped_limited: boolean
  stopping_word: string
  /** Always 0. */
  chat_format: number
  timings: Timings
}

/** A value that is still being written: any key may be missing, and any string unfinished. */
export type PartialOf<T> = T extends string
  ? string
  : T extends readonly (infer Item)[]
    ? PartialOf<Item>[]
    : T extends object
      ? { [Key in keyof T]?: PartialOf<T[Key]> }
      : T

/** The parts are cumulative, except `completion_probabilities`, which covers only the new tokens. */
export interface Chunk<Output = unknown> extends ReplyParts {
  /** The new text: whole characters, from one or more tokens. */
  token: string
  accumulated_text: string
  /** What `content` and `reasoning_content` have gained. */
  delta: { content: string; reasoning_content: string }
  /** Under a JSON constraint, the value so far. Later chunks do not change it. */
  readonly partial?: PartialOf<Output>
}

export type TokenCallback<Output = unknown> = (chunk: Chunk<Output>) => unknown

export interface CompletionStream<Output = unknown> extends AsyncIterable<Chunk<Output>> {
  /** What `completion` would resolve to. */
  readonly result: Promise<CompletionResult<Output>>
}
