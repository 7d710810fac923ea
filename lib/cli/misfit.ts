// Where a text leaves a grammar, and what could have stood there.
import { type Grammar, loadVocabulary, type Matcher } from '../grammar'

/** Characters shown on each side of the place. */
const MARGIN = 60
const FIRST_NON_ASCII = 128

const quote = (text: string) => JSON.stringify(text)
const ascii = (byte: number) => quote(String.fromCharCode(byte))

function describeExpected(matcher: Matcher): string {
  const { forced, bytes } = matcher.expected()
  const ending = matcher.isComplete() ? ['the end'] : []
  if (forced) return [quote(forced), ...ending].join(', ')

  const ranges: [number, number][] = []
  for (const byte of bytes.filter((value) => value < FIRST_NON_ASCII)) {
    const last = ranges.at(-1)
    if (last?.[1] === byte - 1) last[1] = byte
    else ranges.push([byte, byte])
  }
  const named = ranges.map(([first, last]) => (first === last ? ascii(first) : `${ascii(first)}${last > first + 1 ? ' to ' : ', '}${ascii(last)}`))
  const beyond = bytes.some((byte) => byte >= FIRST_NON_ASCII) ? ['some non-ASCII characters'] : []
  return [...named, ...beyond, ...ending].join(', ') || 'another value before this'
}

/** Takes as much of the text as fits, and gives its length. */
function walk(matcher: Matcher, text: string): number {
  let taken = 0
  for (const character of text) {
    if (!matcher.acceptString(character)) break
    taken += character.length
  }
  return taken
}

/** `line:column: cause`, then the line with a caret under it. Of several readings, it takes the one that gets furthest. */
export async function describeMisfit(grammar: Grammar, readings: string[]): Promise<string> {
  const vocabulary = await loadVocabulary(Array.from({ length: 256 }, (_, byte) => Uint8Array.of(byte)))
  const attempts = readings.map((text) => {
    const matcher = grammar.matcher(vocabulary)
    const taken = walk(matcher, text)
    const lines = text.slice(0, taken).split('\n')
    return { matcher, line: lines.length, before: [...lines.at(-1)!], rest: text.slice(taken) }
  })
  const { matcher, line, before, rest } = attempts.sort((a, b) => b.line - a.line || b.before.length - a.before.length)[0]!

  const [found] = rest
  const after = [...rest.slice(0, 2 * MARGIN).split(/\r?\n/)[0]!].slice(0, MARGIN)
  const shown = before.slice(-MARGIN)
  // A control character in the text must not reach the terminal.
  const excerpt = [...shown, ...after].join('').replace(/\p{Cc}/gu, ' ')
  const cause = `found ${found === undefined ? 'the end' : quote(found)}, expected ${describeExpected(matcher)}`
  return `${line}:${before.length + 1}: ${cause}\n  ${excerpt}\n  ${' '.repeat(shown.length)}^`
}
