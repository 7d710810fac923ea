// llama.node's `embedding` and `rerank`.
import type { Engine, RequestHandle } from '../engine'
import { TramlineError } from '../errors'
import { assertKnownOptions, validateText } from '../json'
import type { EmbeddingOptions, RerankOptions, RerankResult } from '../types'

const EUCLIDEAN_NORM = 2

/** The engine concatenates the vectors of an `embed` command. */
export function splitVectors(values: number[], count: number): number[][] {
  const length = values.length / count
  return Array.from({ length: count }, (_, index) => values.slice(index * length, (index + 1) * length))
}

export class PoolingCalls {
  readonly #engine: Engine
  readonly #defaultNormOrder: number

  constructor(engine: Engine, defaultNormOrder: number | undefined) {
    this.#engine = engine
    this.#defaultNormOrder = defaultNormOrder ?? EUCLIDEAN_NORM
  }

  startEmbedding(texts: readonly string[], options: EmbeddingOptions = {}, isTracked = false): RequestHandle<number[][]> {
    const textCount = texts.length
    const { id, result } = this.#engine.startCommand(() => {
      assertKnownOptions(options, 'embedding', ['embd_normalize', 'signal'])
      const embed = { texts: Array.from(texts, (text) => validateText(text, 'embedding')), embd_normalize: options.embd_normalize ?? this.#defaultNormOrder }
      return { command: { embed }, signal: options.signal }
    }, isTracked)
    return { id, result: result.then((values) => splitVectors(values, textCount)) }
  }

  /** The result is sorted by descending score. */
  startReranking(query: string, documents: readonly string[], options: RerankOptions = {}, isTracked = false): RequestHandle<RerankResult[]> {
    // The caller may change its array meanwhile. Rust refuses a value of another type.
    const texts = Array.isArray(documents) ? [...documents] : ((documents ?? null) as string[])
    const { id, result } = this.#engine.startCommand(() => {
      assertKnownOptions(options, 'rerank', ['normalize', 'signal'])
      if ((options.normalize ?? -1) !== -1) throw new TramlineError('ERR_INVALID_OPTION', 'the option normalize must be -1: a score is a single number')
      return { command: { rank: { query: validateText(query, 'rerank'), documents: texts } }, signal: options.signal }
    }, isTracked)
    const rankDocuments = (scores: number[]) =>
      scores.map((score, index) => ({ score, index, document: texts[index] })).sort((left, right) => right.score - left.score)
    return { id, result: result.then(rankDocuments) }
  }
}
