import type { StandardSchemaV1 } from '@standard-schema/spec'
import { type Constraint, isStandard, toConstraint, toPlainSchema } from './constraint'
import { TramlineError } from './errors'
import { Grammar } from './grammar'
import { normalizeImageParts, toImageUrls } from './images'
import { toPlainData } from './json'
import type { NativeGrammar } from './native'
import { toPath } from './paths'
import type { CompletionOptions, Tool } from './types'
import { type CompletionRequest, OPTION_GROUPS } from './wire'

const GROUP_BY_OPTION = new Map(Object.entries(OPTION_GROUPS).flatMap(([group, names]) => names.map((name) => [name, group] as const)))

/** Rust would accept these as fields of the request, instead of refusing them like other unknown options. */
const RESERVED_NAMES = [...Object.keys(OPTION_GROUPS), 'stream', 'extraction']

export interface PreparedRequest<Output> {
  /** Plain JSON data. Rust validates it, and fills in the defaults. */
  fields: CompletionRequest
  grammar: NativeGrammar | undefined
  constraint: Constraint<Output>
  /** The tools whose parameters are a Standard Schema, by name. */
  toolSchemas: ReadonlyMap<string, StandardSchemaV1>
}

/** JSON has no -Infinity. */
export const serializeLogitBias = (pairs: unknown): unknown =>
  Array.isArray(pairs)
    ? pairs.map((pair) => (Array.isArray(pair) && pair[1] === -Infinity ? [pair[0], false, ...pair.slice(2)] : pair))
    : pairs

const toPlainTool = (tool: Tool | undefined) =>
  tool?.function?.parameters ? { ...tool, function: { ...tool.function, parameters: toPlainSchema(tool.function.parameters) } } : tool

const getStandardSchemaEntries = (tool: Tool | undefined): [string, StandardSchemaV1][] =>
  isStandard(tool?.function?.parameters) ? [[tool.function.name, tool.function.parameters]] : []

/** Sorts a completion's options into the groups of the wire type. */
export function prepareRequest<Output>(options: CompletionOptions<Output>): PreparedRequest<Output> {
  const compiled = options.grammar instanceof Grammar ? options.grammar : undefined
  const entries = Object.entries({
    ...options,
    grammar: compiled ? undefined : options.grammar,
    messages: normalizeImageParts(options.messages),
    media_paths: options.media_paths ? toImageUrls(options.media_paths) : undefined,
    logit_bias: serializeLogitBias(options.logit_bias),
    tools: Array.isArray(options.tools) ? options.tools.map(toPlainTool) : options.tools,
    load_state_path: toPath(options.load_state_path),
    save_state_path: toPath(options.save_state_path),
    save_prompt_state_path: toPath(options.save_prompt_state_path),
    signal: undefined,
  }).filter(([, value]) => value !== undefined)
  const [reservedName] = entries.find(([name]) => RESERVED_NAMES.includes(name)) ?? []
  if (reservedName) throw new TramlineError('ERR_INVALID_OPTION', `the option ${reservedName} is unknown; remove it`)

  const selectGroup = (group?: string) => Object.fromEntries(entries.filter(([name]) => GROUP_BY_OPTION.get(name) === group))
  const constraint = toConstraint<Output>(selectGroup('constraint'))
  const groups = Object.keys(OPTION_GROUPS).map((group) => [group, group === 'constraint' ? constraint.options : toPlainData(selectGroup(group))])
  const hasSamplerOption = Object.keys(selectGroup('sampling')).length > 0
  return {
    fields: { ...toPlainData(selectGroup()), ...Object.fromEntries(groups), ...(!hasSamplerOption && { sampling: null }) },
    grammar: compiled?.native,
    constraint: compiled?.constraint ?? constraint,
    toolSchemas: new Map(Array.isArray(options.tools) ? options.tools.flatMap(getStandardSchemaEntries) : []),
  }
}
