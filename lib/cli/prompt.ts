// A prompt from the arguments, from stdin, or from both.
import { fstatSync } from 'node:fs'
import { usageError } from './command'
import { asTyped, readText, STDIN } from './input'

/** How long a parent process has to start writing to a socket, or to close it. */
const STDIN_TIMEOUT_MS = 5000

export interface PendingPrompt {
  /** Waits for the input that may still come. */
  getText(): Promise<string>
  /** Throws if input has arrived that `getText` did not include. */
  assertComplete(): void
}

/** Reads the input that is certain to come. */
export async function beginPrompt(positionals: string[]): Promise<PendingPrompt> {
  const words = positionals.filter((word) => word !== STDIN).join(' ')
  const readWithStdin = async () => [words, asTyped(await readText(STDIN))].filter(Boolean).join('\n\n')
  const isStdinRequested = positionals.includes(STDIN)
  if (!words || isStdinRequested || !fstatSync(0).isSocket()) {
    const prompt = isStdinRequested || !process.stdin.isTTY ? await readWithStdin() : words
    if (!prompt) throw usageError('give a prompt as an argument, on stdin, or both')
    return { getText: async () => prompt, assertComplete() {} }
  }

  // Node gives a child a socket, and may leave it open and empty. Waiting for its end would hang.
  const timeout = AbortSignal.timeout(STDIN_TIMEOUT_MS)
  let [isReadable, isSkipped] = [false, false]
  const settled = new Promise((resolve) => {
    process.stdin.once('readable', () => resolve((isReadable = true))).unref()
    timeout.addEventListener('abort', resolve)
  })
  return {
    async getText() {
      process.stdin.ref()
      await settled
      if (isReadable) return readWithStdin()
      process.stdin.unref()
      isSkipped = true
      console.error('tramline: stdin is open and empty, so it is not read; close it, or add - to wait for it')
      return words
    },
    assertComplete() {
      if (isSkipped && process.stdin.readableLength > 0) throw usageError(`stdin was written more than ${STDIN_TIMEOUT_MS / 1000} s after the start; add - to wait for it`)
    },
  }
}
