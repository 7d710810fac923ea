import type { StandardJSONSchemaV1, StandardSchemaV1 } from '@standard-schema/spec'
import { getErrorMessage, TramlineError } from './errors'
import { parseExactJson } from './exact-json'
import { toPlainData } from './json'
import { parseDouble, parseNumber } from './json-number'
import type { OptionsOf } from './types/options'
import type * as wire from './wire'

/** A JSON Schema as an object or as text, or a Standard Schema such as Zod's. */
export type Schema<Output = unknown> = StandardSchemaV1<unknown, Output> | object | boolean | string

export interface ResponseFormat<Output = unknown> {
  type: 'text' | 'json_object' | 'json_schema'
  json_schema?: { schema: Schema<Output>; name?: string; description?: string; strict?: boolean }
  /** Narrows `json_object`. */
  schema?: Schema<Output>
}

export interface GrammarTrigger {
  /** 0: a token, 1: a word, 2: a pattern, 3: a pattern for the whole text so far. */
  type: number
  value: string
  token?: number
}

/** At most one of `grammar`, `json_schema`, `response_format`, `regex`, `lark`, `ebnf` and `choices`. */
export interface ConstraintOptions<Output = unknown> extends OptionsOf<wire.ConstraintOptions, 'grammar_triggers' | 'json_schema' | 'response_format'> {
  grammar_triggers?: readonly GrammarTrigger[]
  json_schema?: Schema<Output>
  response_format?: ResponseFormat<Output>
}

export interface Constraint<Output = unknown> {
  /** Plain JSON data, for Rust. */
  readonly options: ConstraintOptions
  /** Whether the text that it allows is JSON. */
  readonly isJson: boolean
  /** The Standard Schema that it came from, which may check more than JSON Schema can say. */
  readonly standard: StandardSchemaV1<unknown, Output> | undefined
}

/** ArkType's schemas are functions. */
export const isStandard = (schema: unknown): schema is StandardSchemaV1 =>
  (typeof schema === 'object' || typeof schema === 'function') && schema !== null && '~standard' in schema

/** The model writes what the schema takes as input; defaults and transforms are applied afterwards. */
function toJsonSchema(schema: StandardSchemaV1): object {
  const { vendor, jsonSchema } = schema['~standard'] as StandardSchemaV1.Props & Partial<StandardJSONSchemaV1.Props>
  const createError = (problem: string) =>
    new TramlineError('ERR_CONSTRAINT_UNSUPPORTED', `this ${vendor} schema cannot be written as JSON Schema: ${problem}`)
  if (!jsonSchema) throw createError('it lacks Standard JSON Schema support. Upgrade the library, or pass a JSON Schema')
  try {
    return jsonSchema.input({ target: 'draft-2020-12' })
  } catch (error) {
    throw createError(getErrorMessage(error))
  }
}

export const toPlainSchema = (schema: Schema | undefined) => (isStandard(schema) ? toJsonSchema(schema) : schema)

/** Prepares options for Rust, which validates them. */
export function toConstraint<Output>(options: ConstraintOptions<Output>): Constraint<Output> {
  let standard: StandardSchemaV1 | undefined
  const convertSchema = (schema: Schema | undefined) => toPlainSchema(isStandard(schema) ? (standard = schema) : schema)

  const fields: ConstraintOptions = { ...options, json_schema: convertSchema(options.json_schema) }
  const format = options.response_format
  if (format?.schema) fields.response_format = { ...format, schema: convertSchema(format.schema) }
  if (format?.json_schema?.schema) {
    const json_schema = { ...format.json_schema, schema: convertSchema(format.json_schema.schema) as Schema }
    fields.response_format = { ...(fields.response_format ?? format), json_schema }
  }

  return {
    options: toPlainData(fields, 'ERR_CONSTRAINT_INVALID', { allowsBigInt: true }),
    isJson: (fields.json_schema ?? null) !== null || (format?.type ?? 'text') !== 'text',
    standard: standard as Constraint<Output>['standard'],
  }
}

function describeIssue({ message, path = [] }: StandardSchemaV1.Issue): string {
  const keys = path.map((step) => String(typeof step === 'object' ? step.key : step))
  return `#${keys.map((key) => `/${key}`).join('')}: ${message}`
}

/** The value of the finished text, after a Standard Schema's refinements and transforms. */
export async function toObject<Output>({ standard }: Constraint<Output>, text: string): Promise<Output> {
  return standard ? validateText(standard, text, 'the finished text breaks the schema') : (parseExactJson(text, parseNumber) as Output)
}

/** `violation` begins the message of the error. */
export async function validateText<Output>(standard: StandardSchemaV1<unknown, Output>, text: string, violation: string): Promise<Output> {
  // Its number types reject a `bigint`, so an integer stays a number if that prints as the same digits.
  const value = parseExactJson(text, (literal) => parseDouble(literal) ?? parseNumber(literal))
  const result = await standard['~standard'].validate(value)
  if (!result.issues) return result.value
  const message =
    `${violation} at ${result.issues.map(describeIssue).join('; ')}. ` +
    'A refinement is checked only afterwards: state it as a pattern, range or enum to have it enforced'
  throw Object.assign(new TramlineError('ERR_CONSTRAINT_VIOLATED', message), { text, issues: result.issues })
}
