import type { Schema } from '../constraint'
import type { ImageInput } from './chat'

export interface ExtractionExample {
  text: string
  /** The answer as JSON data, before a Standard Schema's transforms. */
  object: unknown
}

export interface ExtractOptions<Output = unknown> {
  /** Optional with `images`. */
  text?: string
  images?: readonly ImageInput[]
  /** Without images, a string is copied from the text, unless it has a format, a pattern or an enum, or is marked `'x-generated': true`. */
  json_schema: Schema<Output>
  instructions?: string
  examples?: readonly ExtractionExample[]
  /** The call then rejects with `ERR_ABORTED`. */
  signal?: AbortSignal
}

export interface ExtractedField {
  /** The estimated probability that the value is right. For `null`, that the text lacks the fact. */
  confidence: number
  /** `text.slice(...span)` is the value's source. */
  span?: [start: number, end: number]
  /** Whether the model preferred something that the schema or the text forbade. */
  overruled: boolean
}

export interface Extraction<Output = unknown> {
  object: Output
  /** One for each string, number, boolean and `null`, by JSON pointer, such as `/items/0/name`. */
  fields: Record<string, ExtractedField>
}

/** `object` is incomplete and unvalidated, and a later call may change or remove a value. */
export type PartialExtractionCallback = (partial: Extraction) => unknown
