// The grammar engine, for callers who run their own decoding loop.
import { type Constraint, type ConstraintOptions, toConstraint } from './constraint'
import { callNative, toTramlineError, createArgumentError, type TramlineError } from './errors'
import { getAddon } from './host'
import { assertOptions, isTypedArray, toJson } from './json'
import type { NativeGrammar, NativeMatcher, NativeVocabulary } from './native'
import { validatePath } from './paths'

export interface TokenListOptions {
  /** How strings encode bytes: as UTF-8, as GPT-2's `Ġ`, or as SentencePiece's `▁` and `<0x0A>`. */
  encoding?: 'raw' | 'byte_level' | 'sentencepiece'
  /** The EOS token ids. By default one is appended after the last token. */
  eos_tokens?: readonly number[]
  /** The ids that never match as text. */
  special_tokens?: readonly number[]
}

export interface Expected {
  /** The text that must come next, up to 256 bytes of it. */
  forced: string
  /** The allowed values of the next byte. */
  bytes: number[]
}

function assertArgument(condition: boolean, message: string): asserts condition {
  if (!condition) throw createArgumentError(message)
}

/** N-API would round a fraction and wrap a negative number. */
function validateUint32(value: number, name: string): number {
  assertArgument(typeof value === 'number' && value >>> 0 === value, `${name} must be a non-negative integer, not ${typeof value === 'number' ? value : `a value of type ${typeof value}`}`)
  return value
}

/** N-API would replace a lone surrogate with U+FFFD, and no constraint allows a lone surrogate. */
function isWellFormedText(text: string): boolean {
  assertArgument(typeof text === 'string', 'text must be a string')
  return text.isWellFormed()
}

/** A model's tokens. */
export class Vocabulary {
  /** @internal */
  readonly native: NativeVocabulary
  readonly size: number
  /** The length of a mask, in 32-bit words. */
  readonly maskWords: number
  readonly eosTokens: readonly number[]

  /** @internal */
  constructor(handle: NativeVocabulary) {
    this.native = handle
    this.size = handle.size()
    this.maskWords = Math.ceil(this.size / 32)
    this.eosTokens = handle.getEosTokens()
  }

  /** The token's bytes in generated text. Empty for a special token. */
  bytes(token: number): Uint8Array {
    assertArgument(validateUint32(token, 'token') < this.size, `token ${token} is out of range for a vocabulary of size ${this.size}`)
    return Uint8Array.from(this.native.text(token))
  }
}

/** A compiled constraint. It is immutable, and any number of matchers and completions may share it. */
export class Grammar<Output = unknown> {
  /** @internal */
  readonly native: NativeGrammar
  /** @internal */
  readonly constraint: Constraint<Output>
  /** Type-only: propagates a schema's output type to `completion`. */
  declare readonly output?: Output

  /** @internal */
  constructor(handle: NativeGrammar, constraint: Constraint<Output>) {
    this.native = handle
    this.constraint = constraint
  }

  /** Whether generation can produce exactly `text`, under `json_layout: 'any'` if it is JSON. */
  accepts(text: string): boolean {
    return isWellFormedText(text) && callNative(() => this.native.accepts(text))
  }

  /** A matcher at the start of the text. */
  matcher(vocabulary: Vocabulary): Matcher {
    assertArgument(vocabulary instanceof Vocabulary, 'matcher expects a Vocabulary from a model or from loadVocabulary')
    return new Matcher(callNative(() => this.native.matcher(vocabulary.native)), vocabulary)
  }
}

/** A position in a grammar's language. */
export class Matcher {
  /** @internal */
  readonly native: NativeMatcher
  readonly vocabulary: Vocabulary

  /** @internal */
  constructor(handle: NativeMatcher, vocabulary: Vocabulary) {
    this.native = handle
    this.vocabulary = vocabulary
  }

  /** The allowed next tokens: bit `id % 32` of word `id / 32`. Pass `out` to reuse a buffer. */
  mask(out: Uint32Array = new Uint32Array(this.vocabulary.maskWords)): Uint32Array {
    assertArgument(isTypedArray(out, 'Uint32Array'), 'mask expects a Uint32Array')
    callNative(() => this.native.writeMask(out))
    return out
  }

  /** Sets the logit of every disallowed token to -Infinity. */
  applyMask(logits: Float32Array): void {
    assertArgument(isTypedArray(logits, 'Float32Array'), 'applyMask expects a Float32Array')
    callNative(() => this.native.applyMask(logits))
  }

  validTokens(): number[] {
    return callNative(() => this.native.validTokens())
  }

  /** Consumes `token` if it is allowed. Otherwise returns false and leaves the state unchanged. */
  accept(token: number): boolean {
    return callNative(() => this.native.accept(validateUint32(token, 'token')))
  }

  /** Consumes all of `text` as one step, or returns false and leaves the state unchanged. */
  acceptString(text: string): boolean {
    return isWellFormedText(text) && callNative(() => this.native.acceptString(text))
  }

  /** Whether the text may end here. */
  isComplete(): boolean {
    return callNative(() => this.native.isComplete())
  }

  expected(): Expected {
    return callNative(() => this.native.expected())
  }

  /** Rolls back the last `count` accepted tokens or strings. */
  rollback(count = 1): void {
    callNative(() => this.native.rollback(validateUint32(count, 'count')))
  }

  reset(): void {
    callNative(() => this.native.reset())
  }

  /** An independent matcher at the same position. */
  clone(): Matcher {
    return new Matcher(callNative(() => this.native.fork()), this.vocabulary)
  }

  /** The statistics of the mask cache, which all of a grammar's matchers over one vocabulary share. */
  cacheStats(): { hits: number; misses: number } | null {
    return this.native.cacheStats()
  }
}

/** Compiles one constraint, off the event loop. It requires no model. */
export async function compileGrammar<Output = unknown>(options: ConstraintOptions<Output>): Promise<Grammar<Output>> {
  assertOptions(options, 'compileGrammar')
  const constraint = toConstraint(options)
  return new Grammar(await callNative(() => getAddon().compileGrammar(JSON.stringify(constraint.options))), constraint)
}

/** Reads a GGUF file's vocabulary without its weights, or builds one from an array of tokens indexed by id. */
export async function loadVocabulary(
  source: string | URL | readonly (string | Uint8Array)[],
  options: TokenListOptions = {},
): Promise<Vocabulary> {
  assertOptions(options, 'loadVocabulary')
  if (typeof source === 'string' || source instanceof URL) {
    assertArgument(Object.keys(options).length === 0, 'loadVocabulary accepts options only with an array of tokens, not with a GGUF file; remove the options')
    return new Vocabulary(await callNative(() => getAddon().vocabularyFromFile(validatePath(source, 'loadVocabulary'))))
  }
  assertArgument(Array.isArray(source), 'loadVocabulary expects the path of a GGUF file or an array of tokens')
  const tokens = source.map((token) => (isTypedArray(token, 'Uint8Array') ? Array.from(token) : token))
  return new Vocabulary(await callNative(() => getAddon().vocabularyFromList(toJson({ ...options, tokens }))))
}

/**
 * Computes the masks in parallel, off the event loop. `out` is split into equal rows, one for each matcher.
 * Returns each matcher's error or null. The row of a matcher that failed is zero.
 */
export async function computeMasks(matchers: readonly Matcher[], out: Uint32Array): Promise<(TramlineError | null)[]> {
  assertArgument(Array.isArray(matchers) && matchers.every((matcher) => matcher instanceof Matcher), 'computeMasks expects an array of matchers')
  assertArgument(isTypedArray(out, 'Uint32Array'), 'computeMasks expects out to be a Uint32Array')
  const count = matchers.length
  if (count === 0) return []
  const rowLength = out.length / count
  const minRowLength = matchers.reduce((max, { vocabulary }) => Math.max(max, vocabulary.maskWords), 0)
  assertArgument(Number.isInteger(rowLength) && rowLength >= minRowLength, `out.length is ${out.length}; expected ${count} equal rows of at least ${minRowLength} words`)

  const masks = await callNative(() => getAddon().computeMasks(matchers.map((matcher) => matcher.native)))
  assertArgument(out.length === rowLength * count, 'out was detached or resized while the masks were computed')
  return Array.from({ length: count }, (_, index) => {
    const row = out.subarray(index * rowLength, (index + 1) * rowLength)
    try {
      masks.writeRow(index, row)
      return null
    } catch (error) {
      row.fill(0)
      return toTramlineError(error)
    }
  })
}
