import { TramlineError } from './errors'

interface ListenerGroup {
  listeners: Set<() => void>
  callListeners: () => void
}

/** Node warns of a leak at 11 listeners, so each signal gets one, which calls the others. */
const listenersBySignal = new WeakMap<AbortSignal, ListenerGroup>()

/** Calls `listener` on abort, or immediately if `signal` is already aborted. Returns a function that removes the listener. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (signal?.aborted) listener()
  if (!signal) return () => {}
  const entry: ListenerGroup = listenersBySignal.get(signal) ?? { listeners: new Set(), callListeners: () => entry.listeners.forEach((each) => each()) }
  listenersBySignal.set(signal, entry)
  entry.listeners.add(listener)
  signal.addEventListener('abort', entry.callListeners)
  return () => {
    entry.listeners.delete(listener)
    if (entry.listeners.size === 0) signal.removeEventListener('abort', entry.callListeners)
  }
}

export const createAbortError = () => new TramlineError('ERR_ABORTED', 'the call was aborted')

/** Settles as `promise` does, unless `signal` aborts first. */
export function rejectOnAbort<T>(promise: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  return new Promise((resolve, reject) => {
    const removeListener = onAbort(signal, () => reject(createAbortError()))
    promise.then(resolve, reject).finally(removeListener)
  })
}

export function assertSignal(signal: AbortSignal | undefined): void {
  if (signal !== undefined && signal !== null && typeof signal.addEventListener !== 'function')
    throw new TramlineError('ERR_INVALID_OPTION', "the option signal must be an AbortSignal, such as a controller's .signal")
}
