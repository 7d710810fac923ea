import { createArgumentError, getErrorMessage, TramlineError } from './errors'

/** Describes `value` if `JSON.stringify` would drop or alter it. */
function describeUnserializableValue(value: unknown, inArray: boolean): string | undefined {
  switch (typeof value) {
    case 'boolean':
      return undefined
    case 'number':
      return Number.isFinite(value) ? undefined : String(value)
    case 'string':
      return value.isWellFormed() ? undefined : 'a string with a lone surrogate'
    case 'undefined':
      return inArray ? 'undefined' : undefined
    case 'object': {
      if (value === null || Array.isArray(value)) return undefined
      if ('~standard' in value && value.constructor.name !== 'Object') return "a schema library's object"
      const typeName = Object.prototype.toString.call(value).slice('[object '.length, -1)
      return typeName === 'Object' ? undefined : `of type ${typeName}`
    }
    default:
      return `a ${typeof value}`
  }
}

/** The encoding of `src/grammar/schema/big_integer.rs`. Beyond the range of a double, the result is infinite. */
function encodeBigInt(value: bigint): unknown {
  const double = Number(value)
  return Number.isSafeInteger(double) || !Number.isFinite(double) ? double : { 'tramline:integer': String(value) }
}

/** Serializes `value` for Rust. Throws an error with `code` if any part of it would not round-trip. */
export function toJson(value: unknown, code = 'ERR_INVALID_OPTION', { allowsBigInt = false } = {}): string {
  const paths = new Map<unknown, string>()

  function validateEntry(this: unknown, key: string, item: unknown): unknown {
    // `item` is the result of `toJSON`, which applications often define for `BigInt`.
    const original = (this as Record<string, unknown>)[key]
    if (allowsBigInt && typeof original === 'bigint') item = encodeBigInt(original)
    const parent = paths.get(this)
    const path = Array.isArray(this) ? `${parent}[${key}]` : parent ? `${parent}.${key}` : key
    const description = describeUnserializableValue(item, Array.isArray(this)) ?? describeUnserializableValue(key, false)
    if (description) throw new TramlineError(code, `${path || 'the argument'} is ${description}; pass plain JSON data`)
    if (typeof item === 'object') paths.set(item, path)
    return item
  }

  try {
    return JSON.stringify(value, validateEntry)
  } catch (error) {
    if (error instanceof TramlineError) throw error
    throw new TramlineError(code, `the options cannot be serialized as JSON: ${getErrorMessage(error)}`, { cause: error })
  }
}

/** A copy of `value` that `JSON.stringify` serializes without loss. It throws as `toJson` does. */
export const toPlainData = <T>(value: T, code?: string, options?: { allowsBigInt: boolean }): T => JSON.parse(toJson(value, code, options)) as T

export function assertOptions(options: unknown, functionName: string): void {
  if (typeof options !== 'object' || options === null || Array.isArray(options))
    throw createArgumentError(`${functionName} expects an options object`)
}

export function assertOption(isValid: boolean, option: string, requirement: string): asserts isValid {
  if (!isValid) throw new TramlineError('ERR_INVALID_OPTION', `the option ${option} must ${requirement}`)
}

export function assertCallback(callback: unknown, name: string): void {
  if (callback !== undefined && callback !== null && typeof callback !== 'function') throw createArgumentError(`${name} must be a function`)
}

/** For functions whose options are not all validated in Rust. */
export function assertKnownOptions(options: object, functionName: string, knownKeys: readonly string[]): void {
  assertOptions(options, functionName)
  const unknownKey = Object.keys(options).find((key) => !knownKeys.includes(key))
  if (unknownKey) throw new TramlineError('ERR_INVALID_OPTION', `the option ${unknownKey} is unknown; ${functionName} accepts ${knownKeys.join(' and ')}`)
}

export function validateText(text: string, functionName: string): string {
  if (typeof text === 'string' && text.isWellFormed()) return text
  throw createArgumentError(`${functionName} expects a string with no lone surrogate`)
}

/** N-API would round a fraction and wrap a negative number. */
export function toTokens(tokens: ArrayLike<number>, functionName: string): number[] {
  const ids = Array.isArray(tokens) || ArrayBuffer.isView(tokens) ? Array.from(tokens) : undefined
  if (ids?.every((id) => Number.isInteger(id) && id >= 0 && id < 2 ** 31)) return ids
  throw createArgumentError(`${functionName} expects an array of token ids, which are non-negative integers`)
}

/** Not `instanceof`, which fails for an array from another realm, as under Jest. */
export const isTypedArray = (value: unknown, type: string): boolean => Object.prototype.toString.call(value) === `[object ${type}]`
