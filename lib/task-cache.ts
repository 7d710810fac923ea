// An LRU cache of what `classifyText` and `extractObject` compute once per task.
import { rejectOnAbort } from './abort'
import type { TramlineError } from './errors'

const MAX_CACHED_TASK_COUNT = 32

export class TaskCache<Task, Value> {
  readonly #createValue: (task: Task, signal: AbortSignal | undefined) => Promise<Value>
  /** By the JSON of the task. The most recently used comes last. */
  readonly #values = new Map<string, Promise<Value>>()

  constructor(createValue: (task: Task, signal: AbortSignal | undefined) => Promise<Value>) {
    this.#createValue = createValue
  }

  /** Concurrent calls share one creation. If its caller aborts it, the next one starts it again. */
  async getOrCreate(task: Task, signal: AbortSignal | undefined): Promise<Value> {
    const key = JSON.stringify(task)
    const value = this.#values.get(key) ?? this.#createValue(task, signal).catch((error: unknown) => {
      this.#values.delete(key)
      throw error
    })
    this.#values.delete(key)
    this.#values.set(key, value)
    if (this.#values.size > MAX_CACHED_TASK_COUNT) this.#values.delete(this.#values.keys().next().value!)
    try {
      return await rejectOnAbort(value, signal)
    } catch (error) {
      if ((error as TramlineError).code !== 'ERR_ABORTED' || signal?.aborted) throw error
      return this.getOrCreate(task, signal)
    }
  }

  clear(): void {
    this.#values.clear()
  }
}
