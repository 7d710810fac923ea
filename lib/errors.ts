/** The type of every error of this package. `code` is stable; `message` states the cause and the remedy. */
export class TramlineError extends Error {
  override readonly name = 'TramlineError'

  constructor(
    readonly code: string,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options)
  }
}

export const createArgumentError = (message: string) => new TramlineError('ERR_INVALID_ARGUMENT', message)

// Neither uses `instanceof`, which fails for a value from another realm, as under Jest.
export const getErrorMessage = (error: unknown): string => String((error as Error | undefined)?.message ?? error)
export const isPromise = (value: unknown): value is Promise<unknown> =>
  typeof (value as Promise<unknown> | undefined)?.catch === 'function'

/** The message of a Rust error is the JSON `{code, message}`. Any other error is an N-API argument type error. */
export function toTramlineError(error: unknown): TramlineError {
  if (error instanceof TramlineError) return error
  const text = getErrorMessage(error)
  if (!text.startsWith('{"code":')) return new TramlineError('ERR_INVALID_ARGUMENT', text, { cause: error })
  const { code, message } = JSON.parse(text) as { code: string; message: string }
  return new TramlineError(code, message)
}

/** Calls the addon, and converts an exception or a rejection to a `TramlineError`. */
export function callNative<T>(call: () => T): T {
  const rethrow = (error: unknown): never => {
    throw toTramlineError(error)
  }
  try {
    const result = call()
    return isPromise(result) ? (result.catch(rethrow) as T) : result
  } catch (error) {
    return rethrow(error)
  }
}
