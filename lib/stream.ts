import type { RequestHandle } from './engine'
import type { Chunk, CompletionResult, CompletionStream, TokenCallback } from './types'

/** Converts a completion with a callback to an async iterator. It buffers chunks for a slow reader, and calls `onEnd` when that is done. */
export function toStream<Output>(
  startCompletion: (onToken: TokenCallback<Output>, signal: AbortSignal) => RequestHandle<CompletionResult<Output>>,
  onEnd: (id: number) => void,
): CompletionStream<Output> {
  const controller = new AbortController()
  const bufferedChunks: Chunk<Output>[] = []
  let notifyReader = () => {}
  let isFinished = false

  const { id, result } = startCompletion((chunk) => {
    bufferedChunks.push(chunk)
    notifyReader()
  }, controller.signal)
  const markFinished = () => {
    isFinished = true
    notifyReader()
  }
  // This also marks a rejection as handled: it is thrown in the loop, and to whoever awaits the result.
  const settled = result.then(markFinished, markFinished)

  async function* iterateChunks(): AsyncGenerator<Chunk<Output>> {
    try {
      while (bufferedChunks.length > 0 || !isFinished) {
        if (bufferedChunks.length > 0) yield* bufferedChunks.splice(0)
        else await new Promise<void>((resolve) => (notifyReader = resolve))
      }
      await result
    } finally {
      controller.abort()
      await settled
      onEnd(id)
    }
  }

  // A generator that has not started skips its `finally`.
  const generator = iterateChunks()
  const closeGenerator = generator.return.bind(generator)
  return Object.assign(generator, { result, return: (value: unknown) => (controller.abort(), closeGenerator(value)) })
}
