// llama.cpp's log, which is disabled by default. It is polled, because no native thread calls JavaScript.
import { TramlineError } from './errors'
import { getAddon } from './host'

export type LogListener = (level: string, text: string) => void

const listeners = new Set<LogListener>()
let enabled = false

function dispatchLogLines(keepEnabled: boolean): void {
  for (const [level, text] of JSON.parse(getAddon().takeLog(keepEnabled)) as [string, string][]) {
    // A separate microtask, so that a listener's exception does not propagate to the call that logged.
    for (const listener of listeners) queueMicrotask(() => listener(level, text))
  }
}

export function flushLog(): void {
  if (enabled) dispatchLogLines(true)
}

export async function toggleNativeLog(enable: boolean): Promise<void> {
  dispatchLogLines((enabled = Boolean(enable)))
}

export const isNativeLogEnabled = (): boolean => enabled

export function addNativeLogListener(listener: LogListener): { remove(): void } {
  if (typeof listener !== 'function') throw new TramlineError('ERR_INVALID_ARGUMENT', 'addNativeLogListener expects a function')
  listeners.add(listener)
  return { remove: () => void listeners.delete(listener) }
}
