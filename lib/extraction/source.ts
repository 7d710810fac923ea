// One chunk of the text: what the model reads, what it may copy, and where a value occurs.
import type { Mention } from './mentions'

export type Span = [start: number, end: number]

/** A word of these scripts may end at any character, since no space separates it from the next or from a particle. */
const UNSPACED = String.raw`[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\u{20000}-\u{3ffff}]`
const SEGMENT = new RegExp(String.raw`\s+|(?:(?!${UNSPACED})\p{L}\p{M}*)+|\p{N}+|.\p{M}*`, 'gsu')
const NUMBER_WORDS = 'zero one two three four five six seven eight nine ten eleven twelve'.split(' ')
/** The first alternative has groups of thousands, with a space or an apostrophe between them. */
const NUMBER = new RegExp(String.raw`\d{1,3}(?:[ '’\u00a0\u202f]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*|\b(?:${NUMBER_WORDS.join('|')})\b`, 'gi')

/** Keeps every offset, which `toLowerCase` does not for `İ`. */
const foldCase = (text: string) => text.replace(/[^İ]+/g, (run) => run.toLowerCase()).replaceAll('_', ' ')

export const normalizeLineBreaks = (text: string) => text.replace(/\r\n?/g, '\n')

/** With either decimal separator. */
function readNumber(text: string): number[] {
  if (!/\d/.test(text)) return [NUMBER_WORDS.indexOf(text.toLowerCase())]
  return [/[^\d.]/g, /[^\d,]/g].map((ignored) => Number(text.replace(ignored, '').replace(',', '.')))
}

export class Source {
  /** Words, numbers and punctuation marks, with one space for each run of whitespace. */
  readonly segments: string[] = []
  readonly #mentions: Mention[]
  /** The segments, joined. */
  readonly #collapsedText: string
  readonly #foldedText: string
  /** For each boundary between segments, from its offset in `#collapsedText` to that in `text`. */
  readonly #offsets = new Map<number, number>()
  readonly #numberSpans = new Map<number, Span[]>()

  /** `mentions` are those of the whole `text`. */
  constructor(readonly text: string, readonly span: Span, mentions: Mention[]) {
    const [start, end] = span
    const chunk = text.slice(start, end)
    let length = 0
    for (const { 0: segment, index } of chunk.matchAll(SEGMENT)) {
      this.#offsets.set(length, start + index)
      this.segments.push(segment.trim() || ' ')
      length += this.segments.at(-1)!.length
    }
    this.#offsets.set(length, end)
    this.#collapsedText = this.segments.join('')
    this.#foldedText = foldCase(this.#collapsedText)
    this.#mentions = mentions.filter((mention) => mention.start >= start && mention.end <= end)
    for (const { 0: literal, index } of chunk.matchAll(NUMBER)) {
      for (const value of new Set(readNumber(literal))) {
        const spans = this.#numberSpans.get(value) ?? this.#numberSpans.set(value, []).get(value)!
        spans.push([start + index, start + index + literal.length])
      }
    }
  }

  /** The chunk, with the standard form before each mention. */
  getPromptText(): string {
    let [promptText, offset] = ['', this.span[0]]
    for (const { start, end, readings } of this.#mentions) {
      if (this.text.slice(start, end) === readings[0]) continue
      promptText += `${this.text.slice(offset, start)}${readings.join(' or ')} (${this.text.slice(start, end)})`
      offset = end
    }
    return normalizeLineBreaks(promptText + this.text.slice(offset, this.span[1])).trim()
  }

  findCopies(value: string): Span[] {
    return this.#findSegments(this.#collapsedText, value)
  }

  /** For a value that the model may have normalized. */
  findNormalized(value: string | number): Span[] {
    if (typeof value === 'number') {
      const spans = this.#numberSpans.get(Math.abs(value)) ?? this.findCopies(String(value))
      return spans.map(([start, end]) => [value < 0 && this.isNegated(start) ? start - 1 : start, end])
    }
    const mentions = this.#mentions.filter(({ readings }) => readings.includes(value.replace(/^(\d{4}-\d\d-\d\d)T.*/, '$1')))
    if (mentions.length > 0) return mentions.map(({ start, end }) => [start, end])
    return this.#findSegments(this.#foldedText, foldCase(value))
  }

  /** Whether a minus sign, and not a hyphen between words or numbers, comes just before `offset`. */
  isNegated(offset: number): boolean {
    return /(^|[^\p{L}\p{N}])[-−]$/u.test(this.text.slice(Math.max(0, offset - 2), offset))
  }

  /** 2 for an ambiguous date, and otherwise 1. */
  countReadings([start, end]: Span): number {
    return this.#mentions.find((mention) => mention.start === start && mention.end === end)?.readings.length ?? 1
  }

  /** Whether a word of `key` is among the last few before `offset`, as a label is. */
  hasLabel(key: string, offset: number): boolean {
    const labelWords = foldCase(this.text.slice(Math.max(0, offset - 24), offset)).split(/[^\p{L}]+/u)
    return foldCase(key.replace(/(\p{Ll})(\p{Lu})/gu, '$1 $2')).split(' ').some((word) => word && labelWords.includes(word))
  }

  #findSegments(text: string, value: string): Span[] {
    const spans: Span[] = []
    for (let index = value ? text.indexOf(value) : -1; index >= 0; index = text.indexOf(value, index + 1)) {
      const [start, end] = [this.#offsets.get(index), this.#offsets.get(index + value.length)]
      if (start !== undefined && end !== undefined) spans.push([start, end])
    }
    return spans
  }
}
