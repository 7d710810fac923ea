import { TramlineError } from './errors'
import { mayHaveLargeNumbers } from './json-number'
import { type NumberParser, PartialJson } from './partial-json'

/** `JSON.parse` with `parseLiteral` for numbers. Throws `ERR_CONSTRAINT_VIOLATED` if that has no value for one. */
export function parseExactJson(text: string, parseLiteral: NumberParser): unknown {
  if (!mayHaveLargeNumbers(text)) return JSON.parse(text)
  const throwInexact = (literal: string): never => {
    const message = `the finished text has the number ${literal}, which a double cannot hold; set minimum and maximum in the schema, or read error.text`
    throw Object.assign(new TramlineError('ERR_CONSTRAINT_VIOLATED', message), { text })
  }
  // The space terminates a top-level number.
  return new PartialJson((literal) => parseLiteral(literal) ?? throwInexact(literal)).push(`${text} `)()
}
