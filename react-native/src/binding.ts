// Calls into `cpp/Binding.cpp`. `src/mobile.rs` in the crate lists the methods.
import { getErrorMessage, TramlineError } from '../../lib/errors'
import NativeTramline from './NativeTramline'

/** A Rust object. */
export type Handle = object

type Result = string | Handle
type Arguments = [target: Handle | undefined, method: string, text: string, number: number, other: Handle | undefined]

interface Binding {
  call(...args: Arguments): Result
  /** Runs on a new thread, and calls `__tramlineSettle` on completion. */
  start(...args: [...Arguments, callId: number]): void
}

type SettleCallback = (callId: number, isSuccess: boolean, value: unknown) => void

const pendingCalls = new Map<number, { resolve(result: never): void; reject(error: unknown): void }>()
let nextCallId = 0
let binding: Binding | undefined

const settleCall: SettleCallback = (callId, isSuccess, value) => {
  const promise = pendingCalls.get(callId)
  pendingCalls.delete(callId)
  if (isSuccess) promise?.resolve(value as never)
  else promise?.reject(value)
}

function loadBinding(): Binding {
  const createLoadError = (cause: string) => new TramlineError('ERR_ADDON_LOAD', `the native module did not load: ${cause}`)
  if (!NativeTramline) throw createLoadError('it is not linked into this app. Run pod install on iOS, and rebuild the app. Expo Go is not supported')
  Object.assign(globalThis, { __tramlineSettle: settleCall })
  try {
    return NativeTramline.getBinding() as Binding
  } catch (error) {
    throw createLoadError(getErrorMessage(error))
  }
}

/** A synchronous call. An undefined `target` selects the library's top-level functions. */
export function callSync<T extends Result = string>(target: Handle | undefined, method: string, text = '', number = 0, other?: Handle): T {
  return (binding ??= loadBinding()).call(target, method, text, number, other) as T
}

/** An asynchronous call, for long-running methods. */
export function callAsync<T extends Result = string>(target: Handle | undefined, method: string, text = ''): Promise<T> {
  return new Promise((resolve, reject) => {
    const callId = nextCallId++
    binding ??= loadBinding()
    binding.start(target, method, text, 0, undefined, callId)
    pendingCalls.set(callId, { resolve, reject })
  })
}
