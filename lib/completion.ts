import { assertSignal, onAbort } from './abort'
import { toObject, validateText } from './constraint'
import type { EngineClient, FinalEvent } from './engine-client'
import { isPromise } from './errors'
import { AccumulatedOutput } from './output'
import type { PreparedRequest } from './request'
import type { Finish, OutputDelta, Submission, Usage } from './wire'

/** `output` already includes `delta`. If it throws or rejects, the completion stops and rejects with that error. */
export type DeltaListener = (delta: OutputDelta, output: AccumulatedOutput) => unknown

/** What an adapter passes to start a completion. */
export interface CompletionCall<Output> {
  request: PreparedRequest<Output>
  onDelta?: DeltaListener | undefined
  /** Each of them stops the completion. */
  signals: (AbortSignal | undefined)[]
  /** Whether it appears in the queue's status. */
  isTracked?: boolean
}

export interface CompletionOutcome<Output> {
  output: AccumulatedOutput
  finish: Finish
  usage: Usage
  /** The parsed and validated content, if `finish.is_json`. */
  object?: Output
}

const ABORTED: Finish = { reason: 'abort', is_complete: false, is_json: false, stop_string: null }

const hasText = ({ text, parts }: OutputDelta): boolean => Boolean(text || parts.content || parts.reasoning || parts.calls.length)

/** One completion, from its submission to its outcome. */
export class Completion<Output> {
  readonly #client: EngineClient
  readonly #id: number
  readonly #call: CompletionCall<Output>
  readonly #output = new AccumulatedOutput()
  #pendingListenerCount = 0
  /** Called when it is stopped, and when no listener call is pending. */
  #onSettled = (): void => {}
  #isStopped = false
  #hasDroppedText = false
  #listenerFailure: { error: unknown } | undefined

  constructor(client: EngineClient, id: number, call: CompletionCall<Output>) {
    this.#client = client
    this.#id = id
    this.#call = call
  }

  /** The listener is not called after this, and its pending calls are no longer awaited. */
  stop(): void {
    this.#isStopped = true
    this.#client.cancel(this.#id)
    this.#onSettled()
  }

  /** Throws at once if the request is refused. */
  start(): Promise<CompletionOutcome<Output>> {
    const { request, onDelta, signals, isTracked = false } = this.#call
    signals.forEach(assertSignal)
    const submission: Submission = { command: { complete: { ...request.fields, stream: Boolean(onDelta) } }, is_tracked: isTracked }
    const finalEvent = this.#client.submit(this.#id, {
      json: JSON.stringify(submission),
      grammar: request.grammar,
      onDelta: (delta) => this.#handleDelta(delta),
    })
    const removers = signals.map((signal) => onAbort(signal, () => this.stop()))
    return this.#waitForOutcome(finalEvent).finally(() => removers.forEach((removeListener) => removeListener()))
  }

  async #waitForOutcome(finalEvent: Promise<FinalEvent>): Promise<CompletionOutcome<Output>> {
    await Promise.allSettled([finalEvent])
    if (this.#pendingListenerCount > 0 && !this.#isStopped) await new Promise<void>((resolve) => (this.#onSettled = resolve))
    if (this.#listenerFailure) throw this.#listenerFailure.error

    const { finish, usage } = (await finalEvent) as Extract<FinalEvent, { type: 'finish' }>
    const output = this.#output
    // The prefill comes with the first text, which an abort may precede.
    if (finish.reason === 'abort' && !output.text) output.content ||= this.#call.request.fields.prefill_text ?? ''
    // The engine may have reached the end before the stop. The outcome is what the listener has handled.
    if (this.#hasDroppedText || this.#pendingListenerCount > 0) return { output, finish: ABORTED, usage }
    for (const { name, arguments: text } of output.getFinishedCalls()) {
      const schema = this.#call.request.toolSchemas.get(name)
      if (schema) await validateText(schema, text, `the arguments of the tool ${name} break its schema`)
    }
    return { output, finish, usage, ...(finish.is_json && { object: await toObject(this.#call.request.constraint, output.content) }) }
  }

  #handleDelta(delta: OutputDelta): void {
    const { onDelta } = this.#call
    if (onDelta && this.#isStopped && (this.#hasDroppedText ||= hasText(delta))) return
    this.#output.append(delta)
    if (!onDelta || !hasText(delta)) return
    try {
      const returned = onDelta(delta, this.#output)
      if (isPromise(returned)) void this.#trackListenerCall(returned)
    } catch (error) {
      this.#fail(error)
    }
  }

  async #trackListenerCall(promise: Promise<unknown>): Promise<void> {
    this.#pendingListenerCount++
    try {
      await promise
    } catch (error) {
      this.#fail(error)
    }
    if (--this.#pendingListenerCount === 0) this.#onSettled()
  }

  #fail(error: unknown): void {
    this.#listenerFailure ??= { error }
    this.stop()
  }
}
