/** Limits how many tasks run at once. They start in the order of their calls. */
export class Semaphore {
  #freeCount: number
  readonly #waiters = new Set<() => void>()

  constructor(count: number) {
    this.#freeCount = count
  }

  async run<Result>(task: () => Promise<Result>): Promise<Result> {
    if (this.#freeCount > 0) this.#freeCount--
    else await new Promise<void>((resolve) => this.#waiters.add(resolve))
    try {
      return await task()
    } finally {
      const [next] = this.#waiters
      if (next && this.#waiters.delete(next)) next()
      else this.#freeCount++
    }
  }
}
