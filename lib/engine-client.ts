import { callNative, toTramlineError, TramlineError } from './errors'
import { flushLog } from './log'
import type { NativeContext, NativeGrammar } from './native'
import type { Event, OutputDelta, QueueStatus } from './wire'

/** The last event of a request that did not fail. */
export type FinalEvent = Extract<Event, { type: 'finish' | 'done' }>

export interface Submission {
  /** The JSON of a wire `Submission`. */
  json: string
  grammar?: NativeGrammar
  /** Must not throw. */
  onDelta?(delta: OutputDelta): void
}

interface PendingRequest extends Pick<Submission, 'onDelta'> {
  resolve(event: FinalEvent): void
  reject(error: unknown): void
}

/** The contexts that have a step in flight. */
const steppingContexts = new Set<NativeContext>()
let hasSubmittedRequests = false

/** Interrupts every forward pass, for process exit. Returns whether background tasks may exist. */
export function shutDownEngines(): boolean {
  for (const context of steppingContexts) context.shutDown()
  return hasSubmittedRequests
}

/** Drives a native context, with one step in flight while it has work, and routes its events. The queue is in Rust. */
export class EngineClient {
  /** Called when a tracked request changes its status. Must not throw. */
  onStatusChange: (() => void) | undefined
  readonly #context: NativeContext
  readonly #pendingRequests = new Map<number, PendingRequest>()
  /** Asynchronous calls outside the queue. */
  readonly #pendingCalls = new Set<Promise<unknown>>()
  #nextId = 1
  #stepLoop: Promise<void> | undefined
  #isDispatchScheduled = false
  #release: Promise<void> | undefined

  constructor(context: NativeContext) {
    this.#context = context
  }

  assertLoaded(): void {
    if (this.#release) throw new TramlineError('ERR_RELEASED', 'the model has been released; load it again')
  }

  callSync<T>(call: (context: NativeContext) => T): T {
    this.assertLoaded()
    return callNative(() => call(this.#context))
  }

  /** For a method that returns the JSON of a wire type. */
  readJson<T>(call: (context: NativeContext) => string): T {
    return JSON.parse(this.callSync(call)) as T
  }

  callAsync<T>(call: (context: NativeContext) => Promise<T>): Promise<T> {
    const promise = this.callSync(call)
    this.#pendingCalls.add(promise)
    return promise.finally(() => this.#pendingCalls.delete(promise))
  }

  /** Submit under the id before allocating another, since requests start in the order of their ids. */
  allocateId(): number {
    return this.#nextId++
  }

  submit(id: number, { json, grammar, onDelta }: Submission): Promise<FinalEvent> {
    this.callSync((context) => context.submit(id, json, grammar))
    hasSubmittedRequests = true
    const result = new Promise<FinalEvent>((resolve, reject) => this.#pendingRequests.set(id, { resolve, reject, onDelta }))
    this.#scheduleDispatch()
    this.#stepLoop ??= this.#runSteps()
    return result
  }

  /** Null once the model is freed. */
  getQueueStatus(): QueueStatus | null {
    return JSON.parse(this.#context.getStatus()) as QueueStatus | null
  }

  isPending(id: number): boolean {
    return this.#pendingRequests.has(id)
  }

  cancel(id: number): void {
    if (!this.isPending(id)) return
    this.#context.cancel(id)
    this.#scheduleDispatch()
  }

  /** Returns the ids of the completions that have a slot. */
  cancelRunningCompletions(): number[] {
    this.#scheduleDispatch()
    return this.#context.cancelRunningCompletions()
  }

  /** Cancels everything but saves and loads, waits for those, and frees the model. */
  release(): Promise<void> {
    return (this.#release ??= this.#freeContext())
  }

  /** A task in flight keeps the model alive, so all must end first. */
  async #freeContext(): Promise<void> {
    this.#context.cancelComputations()
    this.#scheduleDispatch()
    await Promise.allSettled([this.#stepLoop, ...this.#pendingCalls])
    await callNative(() => this.#context.release())
  }

  async #runSteps(): Promise<void> {
    steppingContexts.add(this.#context)
    // Requests that are submitted together then start in one batch.
    await Promise.resolve()
    for (let isBusy = true; isBusy || this.#pendingRequests.size > 0; ) {
      try {
        isBusy = await this.#context.step()
      } catch (error) {
        isBusy = false
        for (const id of this.#pendingRequests.keys()) {
          this.cancel(id)
          this.#dispatchEvent({ type: 'error', id, error: toTramlineError(error) })
        }
      }
      this.#dispatchEvents()
      flushLog()
    }
    steppingContexts.delete(this.#context)
    this.#stepLoop = undefined
  }

  /** A cancellation yields its event at once, even during a step. A microtask keeps callbacks from nesting. */
  #scheduleDispatch(): void {
    if (this.#isDispatchScheduled) return
    this.#isDispatchScheduled = true
    queueMicrotask(() => {
      this.#isDispatchScheduled = false
      this.#dispatchEvents()
    })
  }

  #dispatchEvents(): void {
    for (;;) {
      const events = JSON.parse(this.#context.takeEvents()) as Event[]
      if (events.length === 0) return
      for (const event of events) this.#dispatchEvent(event)
    }
  }

  #dispatchEvent(event: Event): void {
    if (event.type === 'status_changed') return this.onStatusChange?.()
    const request = this.#pendingRequests.get(event.id)
    if (event.type === 'delta') return request?.onDelta?.(event.delta)
    this.#pendingRequests.delete(event.id)
    if (event.type === 'error') request?.reject(new TramlineError(event.error.code, event.error.message))
    else request?.resolve(event)
  }
}
