/** A text without a match has only numbers that `JSON.parse` reads exactly, or to the nearest double for a fraction. */
const LARGE_NUMBER = /\d{16}|\d[eE][+-]?\d\d/

export const mayHaveLargeNumbers = (json: string): boolean => LARGE_NUMBER.test(json)

/** The significant digits and the exponent, which are equal for literals of equal magnitude. */
function normalizeLiteral(literal: string): string {
  const [, whole = '', fraction = '', exponent = '0'] = /(\d+)(?:\.(\d+))?(?:e([+-]?\d+))?/i.exec(literal) ?? []
  const digits = (whole + fraction).replace(/^0+/, '')
  return digits && `${digits.replace(/0+$/, '')}e${Number(exponent) - fraction.length + digits.length}`
}

/** The nearest double, unless that overflows, underflows to zero, or prints with other digits before the point. */
export function parseDouble(literal: string): number | undefined {
  const value = Number(literal)
  if (value !== 0 && Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value
  return Number.isFinite(value) && normalizeLiteral(String(value)) === normalizeLiteral(literal) ? value : undefined
}

/** A `bigint` for an integer literal outside the safe range, and otherwise the result of `parseDouble`. */
export function parseNumber(literal: string): number | bigint | undefined {
  const digits = /^(-?\d{16,})(?:\.0+)?$/.exec(literal)?.[1]
  return digits === undefined || Number.isSafeInteger(Number(digits)) ? parseDouble(literal) : BigInt(digits)
}
