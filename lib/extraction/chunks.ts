// Splits a text into overlapping chunks.
import type { Span } from './source'

const OVERLAP_FRACTION = 1 / 8
/** In descending order of preference: a paragraph, a line, a sentence, a word. */
const SEPARATORS = ['\n\n', '\n\r\n', '\n', '. ', ' ']

/** An offset from `min` to `max`, after the best separator there. */
function findBoundary(text: string, min: number, max: number): number {
  const window = text.slice(min, max)
  const separator = SEPARATORS.find((candidate) => window.includes(candidate))
  if (separator) return min + window.lastIndexOf(separator) + separator.length
  return text.codePointAt(max - 1)! > 0xffff ? max - 1 : max
}

/** Covers `[start, end]` with at least one chunk, each of at most `maxLength` code units. */
export function splitText(text: string, [start, end]: Span, maxLength: number): Span[] {
  const [chunks, overlap] = [[] as Span[], Math.floor(maxLength * OVERLAP_FRACTION)]
  while (end - start > maxLength) {
    const chunkEnd = findBoundary(text, start + maxLength - overlap, start + maxLength)
    chunks.push([start, chunkEnd])
    start = findBoundary(text, chunkEnd - 2 * overlap, chunkEnd - overlap)
  }
  return [...chunks, [start, end]]
}
