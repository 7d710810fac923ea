// The engine's operations, as the adapters call them.
import { assertSignal, onAbort } from './abort'
import { Completion, type CompletionCall, type CompletionOutcome } from './completion'
import type { EngineClient, FinalEvent } from './engine-client'
import { TramlineError } from './errors'
import { toPlainData } from './json'
import type { Command } from './wire'

export interface RequestHandle<Result> {
  id: number
  /** It rejects if the request is refused. */
  result: Promise<Result>
}

export interface CommandCall {
  command: Command
  signal?: AbortSignal | undefined
}

export class Engine {
  /** The completions whose promises have not settled, by id. */
  readonly #completions = new Map<number, Pick<Completion<unknown>, 'stop'>>()
  #lastDeliveredId = 0
  #maxDeliveredId = 0

  constructor(readonly client: EngineClient) {}

  /** `createCall` validates the options, and may throw. */
  startCompletion<Output>(createCall: () => CompletionCall<Output>): RequestHandle<CompletionOutcome<Output>> {
    const id = this.client.allocateId()
    return { id, result: this.#runCompletion(id, createCall).finally(() => this.recordDelivery(id)) }
  }

  /** Records that a completion's caller has received its end. A slow listener or reader delays that past the queue's knowledge. */
  recordDelivery(id: number): void {
    this.#lastDeliveredId = id
    this.#maxDeliveredId = Math.max(this.#maxDeliveredId, id)
  }

  async saveSession(path: string): Promise<void> {
    this.client.assertLoaded()
    if (this.#lastDeliveredId < this.#maxDeliveredId)
      throw new TramlineError('ERR_SESSION_AMBIGUOUS', 'saveSession is ambiguous because a later completion ended first; pass save_state_path to the completion')
    await this.runCommand({ save_session: path })
  }

  /** Starts any other command. Its result is a list of numbers, which may be empty. */
  startCommand(createCall: () => CommandCall, isTracked = false): RequestHandle<number[]> {
    const id = this.client.allocateId()
    return { id, result: this.#runCommand(id, createCall, isTracked) }
  }

  async runCommand(command: Command): Promise<void> {
    await this.startCommand(() => ({ command })).result
  }

  /** Stops the completions that have a slot, and those that only wait for their listeners. */
  stopRunningCompletions(): void {
    const runningIds = new Set(this.client.cancelRunningCompletions())
    for (const [id, completion] of this.#completions) if (runningIds.has(id) || !this.client.isPending(id)) completion.stop()
  }

  release(): Promise<void> {
    const released = this.client.release()
    for (const completion of this.#completions.values()) completion.stop()
    return released
  }

  async #runCompletion<Output>(id: number, createCall: () => CompletionCall<Output>): Promise<CompletionOutcome<Output>> {
    this.client.assertLoaded()
    try {
      const completion = new Completion(this.client, id, createCall())
      const outcome = completion.start()
      this.#completions.set(id, completion)
      return outcome.finally(() => this.#completions.delete(id))
    } catch (error) {
      this.client.callSync((context) => context.recordRefusedCompletion(id))
      throw error
    }
  }

  async #runCommand(id: number, createCall: () => CommandCall, isTracked: boolean): Promise<number[]> {
    const { command, signal } = createCall()
    assertSignal(signal)
    const finalEvent = this.client.submit(id, { json: JSON.stringify({ command: toPlainData(command), is_tracked: isTracked }) })
    const removeListener = onAbort(signal, () => this.client.cancel(id))
    return ((await finalEvent.finally(removeListener)) as Extract<FinalEvent, { type: 'done' }>).values
  }
}
