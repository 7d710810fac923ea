import type { GrammarTrigger, Schema } from '../constraint'
import type * as wire from '../wire'
import type { OptionsOf } from './options'

export interface ToolCall {
  type: 'function'
  id?: string
  /** `arguments` is JSON text. */
  function: { name: string; arguments: string }
}

export interface Tool {
  type: 'function'
  function: { name: string; description?: string; parameters?: Exclude<Schema, string | boolean>; strict?: boolean }
}

/** The bytes of a PNG, JPEG or WebP file, a data URL, or a path or `file:` URL. */
export type ImageInput = Uint8Array | ArrayBuffer | string | URL

export interface MessagePart {
  /** `'text'`, `'refusal'`, or in a user message `'image_url'` or `'image'`. */
  type: string
  /** A path must be in one of the `image_directories`. */
  image_url?: string | { url?: ImageInput; detail?: string }
  image?: ImageInput
  text?: string
  refusal?: string
}

export interface ChatMessage {
  /** `'system'`, `'developer'`, `'user'`, `'assistant'`, `'tool'` or `'function'`. */
  role: string
  content?: string | readonly MessagePart[] | null
  tool_calls?: readonly ToolCall[] | null
  tool_call_id?: string
  /** Other fields go to the template. */
  [field: string]: unknown
}

export interface ChatOptions extends OptionsOf<wire.ChatOptions, 'chat_template_kwargs' | 'now' | 'tools' | 'tool_choice'> {
  chat_template_kwargs?: Record<string, unknown>
  /** The template's clock, in seconds since 1970. */
  now?: number | string
  tools?: readonly Tool[]
  /** `'auto'`, `'required'`, `'none'` or a tool's name. */
  tool_choice?: string | { type: 'function'; function: { name: string } }
}

export interface FormattedChat {
  type: 'jinja' | 'llama-chat'
  prompt: string
  /** Carries the messages and the options. Pass it to `completion` with the prompt. */
  chat_parser: string
  thinking_forced_open: boolean
  thinking_start_tag?: string
  thinking_end_tag?: string
  has_media: boolean
  /** The URLs of the image parts, for the prompt's `<__media__>` markers. */
  media_paths: string[]
  // The rest is always empty, and exists for compatibility with llama.node.
  chat_format: number
  generation_prompt: string
  grammar: string
  grammar_lazy: boolean
  grammar_triggers: GrammarTrigger[]
  preserved_tokens: string[]
  additional_stops: string[]
}
