// The sampler chain, for callers who run their own decoding loop.
import { callNative, createArgumentError } from './errors'
import { Vocabulary } from './grammar'
import { getAddon } from './host'
import { assertOptions, isTypedArray, toJson, toTokens } from './json'
import type { NativeSampler } from './native'
import { serializeLogitBias } from './request'
import type { SamplingOptions } from './types'

export interface SamplerOptions extends SamplingOptions {
  /** Required by `dry_sequence_breakers` and `ignore_eos`. */
  vocabulary?: Vocabulary
}

export class Sampler {
  readonly #createNative: () => NativeSampler
  readonly #isCfgEnabled: boolean
  #native: NativeSampler

  /** @internal */
  constructor({ vocabulary, ...options }: SamplerOptions) {
    if (vocabulary !== undefined && !(vocabulary instanceof Vocabulary))
      throw createArgumentError('the option vocabulary must be a Vocabulary from a model or from loadVocabulary')
    const json = toJson({ ...options, logit_bias: serializeLogitBias(options.logit_bias) })
    this.#createNative = () => callNative(() => getAddon().createSampler(json, vocabulary?.native))
    this.#native = this.#createNative()
    this.#isCfgEnabled = (options.cfg_scale ?? 1) !== 1
  }

  /** Samples the next token and appends it to the history. `logits` is not modified, and -Infinity bans a token. */
  sample(logits: Float32Array, negativeLogits?: Float32Array): number {
    if (!isTypedArray(logits, 'Float32Array')) throw createArgumentError('sample expects a Float32Array')
    const hasValidNegativeLogits = isTypedArray(negativeLogits, 'Float32Array') && negativeLogits?.length === logits.length
    if (this.#isCfgEnabled ? !hasValidNegativeLogits : negativeLogits !== undefined)
      throw createArgumentError('classifier-free guidance requires both a cfg_scale other than 1 and negativeLogits of the same length as logits')
    return callNative(() => this.#native.sample(logits, negativeLogits))
  }

  /** Appends tokens that it did not sample, such as prompt tokens, to the history. */
  accept(tokens: readonly number[] | Int32Array | Uint32Array): void {
    this.#native.accept(toTokens(tokens, 'accept'))
  }

  /** Clears the history. */
  reset(): void {
    this.#native = this.#createNative()
  }
}

/** The chain that `completion` uses. With the same seed, history and logits, it samples the same tokens. */
export function createSampler(options: SamplerOptions = {}): Sampler {
  assertOptions(options, 'createSampler')
  return new Sampler(options)
}
