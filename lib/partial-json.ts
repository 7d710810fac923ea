import { parseNumber } from './json-number'

/** Returns undefined for a literal that it cannot represent. */
export type NumberParser = (literal: string) => number | bigint | undefined

/** An open array or object. Its arrays are append-only, so a length identifies a snapshot. */
interface Container {
  readonly values: unknown[]
  /** Only an object has keys. It is one element longer than `values` while a value is pending. */
  readonly keys: string[] | undefined
  readonly parent: Position | undefined
}

interface Position {
  readonly container: Container
  readonly count: number
}

const ESCAPES: Record<string, string> = { b: '\b', f: '\f', n: '\n', r: '\r', t: '\t' }

/** `Object.fromEntries` defines own properties, so `__proto__` is an ordinary key. */
const buildValue = ({ keys }: Container, values: unknown[]): unknown =>
  keys ? Object.fromEntries(values.map((value, index) => [keys[index]!, value])) : values

/** Closes every open container around `partialValue`, which is undefined between values. */
function closeContainers({ container, count }: Position, partialValue: unknown): unknown {
  for (;;) {
    const values = container.values.slice(0, count)
    if (partialValue !== undefined) values.push(partialValue)
    if (!container.parent) return values[0]
    partialValue = buildValue(container, values)
    count = container.parent.count
    container = container.parent.container
  }
}

/**
 * An incremental JSON parser that reads each character once. The input must be a prefix of valid JSON.
 * An unterminated string is included. A number or a keyword is included only once terminated, since `1` may become `12`.
 */
export class PartialJson {
  /** The outermost container holds the top-level value. */
  #container: Container = { values: [], keys: undefined, parent: undefined }
  #literal = ''
  #string: string | undefined
  #escape: string | undefined
  #highSurrogate = ''
  readonly #parseNumber: NumberParser

  /** A literal for which `numberParser` has no value becomes the nearest double. */
  constructor(numberParser: NumberParser = parseNumber) {
    this.#parseNumber = numberParser
  }

  /** Parses `text`, and returns a function that lazily builds a snapshot of the value at this position. */
  push(text: string): () => unknown {
    for (const character of text) {
      if (this.#string === undefined) this.#readStructure(character)
      else if (this.#escape === undefined) this.#readString(character)
      else this.#readEscape(this.#escape + character)
    }
    const position = this.#getPosition()
    const partialValue = this.#expectsKey() ? undefined : this.#string
    return () => closeContainers(position, partialValue)
  }

  #getPosition(): Position {
    return { container: this.#container, count: this.#container.values.length }
  }

  #expectsKey(): boolean {
    return this.#container.keys?.length === this.#container.values.length
  }

  #readStructure(character: string): void {
    if (!'{}[]",: \t\r\n'.includes(character)) {
      this.#literal += character
      return
    }
    if (this.#literal) this.#container.values.push(this.#parseLiteral(this.#literal))
    this.#literal = ''

    if (character === '"') this.#string = ''
    else if (character === '{' || character === '[') {
      this.#container = { values: [], keys: character === '{' ? [] : undefined, parent: this.#getPosition() }
    } else if (character === '}' || character === ']') {
      const closed = this.#container
      this.#container = closed.parent!.container
      this.#container.values.push(buildValue(closed, closed.values.slice()))
    }
  }

  #parseLiteral(literal: string): unknown {
    return (/^[-\d]/.test(literal) ? this.#parseNumber(literal) : undefined) ?? JSON.parse(literal)
  }

  #readString(character: string): void {
    if (character === '\\') this.#escape = ''
    else if (character !== '"') this.#append(character)
    else {
      this.#append('')
      const list = this.#expectsKey() ? this.#container.keys! : this.#container.values
      list.push(this.#string!)
      this.#string = undefined
    }
  }

  #readEscape(escape: string): void {
    const isUnicodeEscape = escape.startsWith('u')
    this.#escape = isUnicodeEscape && escape.length < 'uXXXX'.length ? escape : undefined
    if (this.#escape !== undefined) return
    this.#append(isUnicodeEscape ? String.fromCharCode(parseInt(escape.slice(1), 16)) : (ESCAPES[escape] ?? escape))
  }

  /** Buffers a high surrogate until the next code unit arrives. */
  #append(text: string): void {
    const isHighSurrogate = text.length === 1 && text >= '\ud800' && text <= '\udbff'
    this.#string += this.#highSurrogate + (isHighSurrogate ? '' : text)
    this.#highSurrogate = isHighSurrogate ? text : ''
  }
}
