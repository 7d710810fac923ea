// Carries the options of `getFormattedChat` to `completion` in `chat_parser`. Rust carries the messages and the chat options.
import { isStandard } from './constraint'
import { TramlineError } from './errors'
import type { PreparedRequest } from './request'
import { findSchema, registerSchema } from './schema-registry'
import type { CompletionOptions, FormattedChat, Tool } from './types'

interface ChatParserState {
  chat?: { tools?: Tool[] | null }
  constraint?: CompletionOptions
  /** The options that are neither chat options nor part of the constraint. */
  options?: CompletionOptions
  /** The ids of Standard Schemas: the constraint's, and each tool's by index. */
  schema_id?: string
  tool_schema_ids?: (string | null)[]
}

const CONSTRAINT_OPTIONS = ['grammar', 'json_schema', 'regex', 'lark', 'ebnf', 'choices'] as const

/** Keeps a formatted chat's schemas alive as long as it is. */
const schemasByFormattedChat = new WeakMap<FormattedChat, unknown[]>()

export function attachOptions(formatted: FormattedChat, request: PreparedRequest<unknown>, tools: readonly Tool[] | undefined): FormattedChat {
  const { messages: _messages, chat: _chat, constraint, sampling, files, ...ungrouped } = request.fields
  const schemas = [request.constraint.standard, ...(tools ?? []).map((tool) => tool.function.parameters)]
  const [schema_id, ...tool_schema_ids] = schemas.map((schema) => (isStandard(schema) ? registerSchema(schema) : undefined))
  const state = { ...JSON.parse(formatted.chat_parser), constraint, options: { ...ungrouped, ...sampling, ...files }, schema_id, tool_schema_ids }
  const result = { ...formatted, chat_parser: JSON.stringify(state) }
  schemasByFormattedChat.set(result, schemas)
  return result
}

/** Adds the options that `options.chat_parser` carries, except those that `options` sets itself. */
export function restoreOptions<Output>(options: CompletionOptions<Output>): CompletionOptions<Output> {
  const state = options.messages?.length ? undefined : parseState(options.chat_parser)
  if (!state) return options
  const overrides: CompletionOptions = Object.fromEntries(Object.entries(options).filter(([name, value]) => isOverride(name, value, options)))
  const hasConstraint = CONSTRAINT_OPTIONS.some((name) => name in overrides) || (overrides.response_format?.type ?? 'text') !== 'text'
  if (!hasConstraint) delete overrides.response_format
  return {
    ...state.options,
    ...(hasConstraint ? { key_order: state.constraint?.key_order, extra_keys: state.constraint?.extra_keys } : restoreConstraint(state)),
    ...(!overrides.tools && restoreTools(state)),
    ...overrides,
  } as CompletionOptions<Output>
}

/** Invalid text is left for Rust to reject. */
function parseState(text: unknown): ChatParserState | undefined {
  try {
    return typeof text === 'string' ? (JSON.parse(text) as ChatParserState) : undefined
  } catch {
    return undefined
  }
}

/** Callers also pass back the formatted chat's grammar fields, which are always empty. */
function isOverride(name: string, value: unknown, { grammar }: CompletionOptions): boolean {
  if (value === undefined || value === null) return false
  if (name === 'preserved_tokens') return !Array.isArray(value) || value.length > 0
  return grammar !== '' || !['grammar', 'grammar_lazy', 'grammar_triggers'].includes(name)
}

function getSchema(id: string, option: string): object {
  const schema = findSchema(id)
  if (schema) return schema
  const message = `chat_parser refers to a Standard Schema that is from another process or was garbage collected; pass ${option} to completion too`
  throw new TramlineError('ERR_INVALID_OPTION', message)
}

function restoreConstraint({ constraint, schema_id }: ChatParserState): CompletionOptions | undefined {
  return schema_id ? { ...constraint, response_format: undefined, json_schema: getSchema(schema_id, 'the schema') } : constraint
}

function restoreTools({ chat, tool_schema_ids: ids }: ChatParserState): CompletionOptions | undefined {
  if (!ids?.some(Boolean)) return undefined
  const restoreTool = (tool: Tool, id?: string | null) => (id ? { ...tool, function: { ...tool.function, parameters: getSchema(id, 'tools') } } : tool)
  return { tools: chat?.tools?.map((tool, index) => restoreTool(tool, ids[index])) }
}
