import { onAbort } from './abort'
import { callNative } from './errors'
import { flushLog } from './log'
import type { NativeJob } from './native'

const POLL_INTERVAL_MS = 50

const activeJobs = new Set<NativeJob<unknown>>()

export const cancelJobs = (): void => activeJobs.forEach((job) => job.cancel())

/** Runs a native job, reports its progress from 0 to 1, and cancels it on abort. `onProgress` must not throw. */
export async function runJob<Result>(
  job: NativeJob<Result>,
  signal: AbortSignal | undefined,
  onProgress: (progress: number) => void,
): Promise<Result> {
  const removeAbortListener = onAbort(signal, () => job.cancel())
  activeJobs.add(job)
  const timer = setInterval(() => {
    onProgress(job.progress())
    flushLog()
  }, POLL_INTERVAL_MS)
  try {
    return await callNative(() => job.run())
  } finally {
    clearInterval(timer)
    removeAbortListener()
    activeJobs.delete(job)
    flushLog()
  }
}
