import type { LoadStatus } from '../types'

export type StatusListener = (status: LoadStatus) => void

/** Runs `work`, and reports its progress to `onStatus`, and on stderr if that is a terminal. */
export async function withProgress<T>(label: string, onStatus: StatusListener | undefined, work: (report: StatusListener) => Promise<T>): Promise<T> {
  const terminal = process.stderr
  let lastLine = ''
  function reportStatus(status: LoadStatus): void {
    onStatus?.(status)
    const line = `${String(Math.floor(status.fraction * 100)).padStart(3)}% ${label}`
    if (!terminal.isTTY || line === lastLine) return
    lastLine = line
    // A carriage return cannot overwrite a line that has wrapped.
    terminal.write(`\r${line.slice(0, (terminal.columns || Infinity) - 1)}`)
  }
  try {
    return await work(reportStatus)
  } finally {
    if (lastLine) terminal.write('\n')
  }
}
