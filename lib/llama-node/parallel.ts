// llama.node's `parallel` calls. They use the same queue as all others.
import type { Engine, RequestHandle } from '../engine'
import { createArgumentError, TramlineError } from '../errors'
import { assertCallback, assertKnownOptions } from '../json'
import type {
  Chunk, CompletionOptions, CompletionResult, EmbeddingOptions, ParallelStatus, RequestStatus, RerankOptions, RerankResult,
} from '../types'
import type { ActiveRequest, QueueStatus, WaitingRange } from '../wire'
import { startCompletion, toTimings } from './completion'
import type { PoolingCalls } from './pooling'

export interface ParallelConfig {
  n_parallel?: number
  /** Has no effect: the batch size is set at loading. */
  n_batch?: number
}

export interface ParallelResult<Output = unknown> extends CompletionResult<Output> {
  requestId: number
  stopped_limit: boolean
  stopped_word: boolean
  timings: CompletionResult['timings'] & { cache_n: number }
}

export interface Queued<Result> {
  requestId: number
  promise: Promise<Result>
}

function describeActiveRequest({ id, kind, status, usage }: ActiveRequest): RequestStatus {
  return {
    request_id: id,
    type: kind as RequestStatus['type'],
    state: status === 'preprocessing' ? 'queued' : usage.decode_passes > 0 ? 'generating' : 'processing_prompt',
    prompt_length: usage.prompt_tokens,
    tokens_generated: usage.generated_tokens,
    prompt_ms: usage.prefill_ms,
    generation_ms: usage.decode_ms,
    tokens_per_second: toTimings(usage).predicted_per_second,
  }
}

function describeWaitingRequests({ first_id, count, kind }: WaitingRange): RequestStatus[] {
  const counters = { prompt_length: 0, tokens_generated: 0, prompt_ms: 0, generation_ms: 0, tokens_per_second: 0 }
  return Array.from({ length: count }, (_, index) => ({ request_id: first_id + index, type: kind as RequestStatus['type'], state: 'queued', ...counters }))
}

/** `requests` is built on first access, since a subscriber gets a status for every change in a queue of any length. */
function toParallelStatus({ concurrency, active, waiting }: QueueStatus): ParallelStatus {
  let requests: RequestStatus[] | undefined
  return {
    n_parallel: concurrency,
    active_slots: active.length,
    queued_requests: waiting.reduce((sum, { count }) => sum + count, 0),
    get requests() {
      const compareIds = (left: RequestStatus, right: RequestStatus) => left.request_id - right.request_id
      return (requests ??= [...active.map(describeActiveRequest), ...waiting.flatMap(describeWaitingRequests)].sort(compareIds))
    },
  }
}

function toQueued<Value, Result>({ id, result }: RequestHandle<Value>, convert: (value: Value) => Result): Queued<Result> {
  const promise = result.then(convert)
  // A caller that stops a request seldom awaits it.
  promise.catch(() => {})
  return { requestId: id, promise }
}

export class Parallel {
  readonly #engine: Engine
  readonly #pooling: PoolingCalls
  readonly #loadedConcurrency: number
  readonly #subscribers = new Set<(status: ParallelStatus) => void>()
  #isEnabled = false

  /** @internal */
  constructor(engine: Engine, pooling: PoolingCalls, loadedConcurrency: number) {
    this.#engine = engine
    this.#pooling = pooling
    this.#loadedConcurrency = loadedConcurrency
    engine.client.onStatusChange = () => this.#publishStatus()
  }

  /** Sets how many completions run at once, for those that are submitted after this call. */
  async enable(config: ParallelConfig = {}): Promise<boolean> {
    assertKnownOptions(config, 'parallel.enable', ['n_parallel', 'n_batch'])
    await this.#setConcurrency(config.n_parallel ?? Math.max(2, this.#loadedConcurrency))
    return (this.#isEnabled = true)
  }

  configure(config: ParallelConfig): Promise<boolean> {
    return this.enable(config)
  }

  disable(): void {
    this.#isEnabled = false
    // It fails only after the model is released.
    this.#setConcurrency(this.#loadedConcurrency).catch(() => {})
  }

  isEnabled(): boolean {
    return this.#isEnabled
  }

  /** After `stop`, the promise rejects with `ERR_ABORTED`. */
  async completion<Output = unknown>(
    options: CompletionOptions<Output>,
    onToken?: (requestId: number, chunk: Chunk<Output> & { requestId: number }) => unknown,
  ): Promise<Queued<ParallelResult<Output>> & { stop(): void }> {
    assertCallback(onToken, 'onToken')
    const controller = new AbortController()
    const handle: RequestHandle<CompletionResult<Output>> = startCompletion(this.#engine, options, {
      onToken: onToken && ((chunk) => onToken(handle.id, Object.assign(chunk, { requestId: handle.id }))),
      signal: controller.signal,
      isTracked: true,
    })
    const queued = toQueued(handle, (result) => {
      if (controller.signal.aborted) throw new TramlineError('ERR_ABORTED', 'Request cancelled')
      const timings = { ...result.timings, cache_n: result.tokens_cached }
      return { ...result, requestId: handle.id, stopped_limit: result.stopped_limited, stopped_word: result.stopped_words, timings }
    })
    return { ...queued, stop: () => controller.abort() }
  }

  async embedding(text: string, options?: EmbeddingOptions): Promise<Queued<{ embedding: number[] }>> {
    return toQueued(this.#pooling.startEmbedding([text], options, true), ([values]) => ({ embedding: values!.map(Math.fround) }))
  }

  async rerank(query: string, documents: readonly string[], options?: RerankOptions): Promise<Queued<RerankResult[]>> {
    return toQueued(this.#pooling.startReranking(query, documents, options, true), (results) => results)
  }

  /** Of the requests that were made through `parallel`. */
  getStatus(): ParallelStatus {
    return toParallelStatus(this.#engine.client.getQueueStatus() ?? { concurrency: this.#loadedConcurrency, active: [], waiting: [] })
  }

  /** Calls back after requests are submitted, change their state or end. */
  subscribeToStatus(callback: (status: ParallelStatus) => void): { remove(): void } {
    if (typeof callback !== 'function') throw createArgumentError('subscribeToStatus expects a function')
    this.#subscribers.add(callback)
    return { remove: () => void this.#subscribers.delete(callback) }
  }

  async #setConcurrency(count: number): Promise<void> {
    if (!Number.isInteger(count) || count < 1) throw new TramlineError('ERR_INVALID_OPTION', 'the option n_parallel must be an integer from 1')
    await this.#engine.runCommand({ set_concurrency: count })
  }

  /** Each call is a microtask, so that a subscriber that throws cannot fail a request. */
  #publishStatus(): void {
    for (const subscriber of this.#subscribers) {
      const status = this.getStatus()
      queueMicrotask(() => subscriber(status))
    }
  }
}
