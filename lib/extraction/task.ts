// Validates the options of `extractObject`, and compiles its schema.
import { assertSignal } from '../abort'
import { type Constraint, toConstraint } from '../constraint'
import { parseExactJson } from '../exact-json'
import { compileGrammar } from '../grammar'
import { assertKnownOptions, assertOption, toPlainData, validateText } from '../json'
import { parseNumber } from '../json-number'
import type { NativeGrammar } from '../native'
import type { ExtractionExample, ExtractOptions } from '../types'

const GENERATED_KEYWORD = 'x-generated'
/** Only a string that nothing but its length constrains is copied. This constraint changes no useful value. */
const GENERATED_CONSTRAINT = { not: { const: '\0' } }
const DATA_KEYWORDS = new Set(['const', 'default', 'enum', 'examples'])
const MAP_KEYWORDS = new Set(['$defs', 'definitions', 'dependentSchemas', 'patternProperties', 'properties'])
/** With one of these, the members of the root depend on each other. */
const JOINT_KEYWORD = /^(\$(ref|dynamicRef|recursiveRef)|(all|any|one)Of|not|if|const|enum|(pattern|min|max)Properties|dependen.*)$/
const RESTRICTING_KEYWORD = /"(enum|const|format|pattern|boolean|\$ref)"/
const COMMENT = /(?:\/\/|#).*|\/\*[^]*?\*\//
const TRAILING_COMMA = /,(?=\s*[\]}])/
/** Each member takes a request. */
const MAX_SEPARATE_MEMBER_COUNT = 64

/** Everything but the text. */
export interface ExtractionTask {
  /** Plain JSON data, or its text. */
  schema: unknown
  instructions: string
  examples: readonly ExtractionExample[]
}

export interface Member {
  key: string
  isRequired: boolean
  isScalar: boolean
  mayBeString: boolean
  /** Whether it may be `[]`. */
  mayBeEmpty: boolean
  /** Whether it may be `[]` or `null`, or be left out. */
  mayBeAbsent: boolean
  /** Its description or `''`, if it is a free string or number, so that the model needs no schema to answer it. */
  plainDescription: string | undefined
}

export interface CompiledSchema {
  grammar: NativeGrammar
  /** The keys of the root, if each can be extracted by itself. */
  members: Member[] | undefined
  json: string
}

type Keywords = Record<string, unknown>

const isKeywords = (value: unknown): value is Keywords => typeof value === 'object' && value !== null && !Array.isArray(value)
const mapValues = (object: Keywords, convert: (value: unknown, key: string) => unknown): Keywords =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, convert(value, key)]))

export function parseTask<Output>(options: ExtractOptions<Output>): { task: ExtractionTask; constraint: Constraint<Output> } {
  assertKnownOptions(options, 'extractObject', ['text', 'images', 'json_schema', 'instructions', 'examples', 'signal'])
  assertOption(Array.isArray(options.images ?? []), 'images', 'be an array')
  validateText(options.images?.length ? (options.text ?? '') : options.text!, 'the option text of extractObject')
  assertSignal(options.signal)
  const constraint = toConstraint<Output>({ json_schema: options.json_schema })
  assertOption(constraint.isJson, 'json_schema', 'be a JSON Schema or a Standard Schema')
  const { instructions = '', examples = [] } = toPlainData({ instructions: options.instructions, examples: options.examples })
  assertOption(typeof instructions === 'string', 'instructions', 'be a string')
  assertOption(Array.isArray(examples), 'examples', 'be an array of { text, object }')
  for (const [index, example] of examples.entries())
    assertOption(typeof example?.text === 'string' && example.object !== undefined, `examples[${index}]`, 'be { text, object }')
  return { task: { schema: constraint.options.json_schema, instructions, examples }, constraint }
}

/** The mark also covers the subschemas that are written inside the marked one. */
function constrainGeneratedStrings(schema: unknown, isInherited: boolean): unknown {
  if (!isKeywords(schema)) return Array.isArray(schema) ? schema.map((item) => constrainGeneratedStrings(item, isInherited)) : schema
  const isGenerated = isInherited || schema[GENERATED_KEYWORD] === true
  const convert = (subschema: unknown) => constrainGeneratedStrings(subschema, isGenerated)
  const converted = mapValues(schema, (value, key) =>
    DATA_KEYWORDS.has(key) ? value : MAP_KEYWORDS.has(key) && isKeywords(value) ? mapValues(value, convert) : convert(value))
  const mayBeString = [schema.type].flat().includes('string') || '$ref' in schema
  return isGenerated && mayBeString ? { ...converted, allOf: [converted.allOf ?? [], GENERATED_CONSTRAINT].flat() } : converted
}

/** For a schema with separate members. */
export function isValidMember(grammar: NativeGrammar, key: string, json: string): boolean {
  const member = `{${JSON.stringify(key)}:${json}`
  return grammar.acceptsPrefix(`${member},`) || grammar.accepts(`${member}}`)
}

function listSeparateMembers(schema: unknown, grammar: NativeGrammar): CompiledSchema['members'] {
  if (!isKeywords(schema) || !isKeywords(schema.properties) || Object.keys(schema).some((key) => JOINT_KEYWORD.test(key))) return undefined
  const { properties } = schema
  const requiredKeys = new Set(Array.isArray(schema.required) ? (schema.required as string[]) : [])
  const keys = [...new Set([...Object.keys(properties), ...requiredKeys])]
  if (keys.length > MAX_SEPARATE_MEMBER_COUNT) return undefined
  const members = keys.flatMap((key) => {
    const mayStartWith = (text: string) => grammar.acceptsPrefix(`{${JSON.stringify(key)}:${text}`)
    const [isRequired, mayBeEmpty] = [requiredKeys.has(key), isValidMember(grammar, key, '[]')]
    const mayBeAbsent = !isRequired || mayBeEmpty || isValidMember(grammar, key, 'null')
    const [isScalar, subschema] = [!mayStartWith('[') && !mayStartWith('{'), properties[key]]
    const isPlain = isScalar && isKeywords(subschema) && !RESTRICTING_KEYWORD.test(JSON.stringify(subschema))
    const plainDescription = isPlain ? String(subschema.description ?? subschema.title ?? '') : undefined
    // A key may have a schema that no value satisfies.
    return mayStartWith('') ? [{ key, isRequired, isScalar, mayBeString: mayStartWith('"'), mayBeEmpty, mayBeAbsent, plainDescription }] : []
  })
  return members.length > 0 ? members : undefined
}

/** Invalid text is left for Rust to refuse. */
function parseSchemaText(text: string): unknown {
  const removeOutsideStrings = (json: string, pattern: RegExp) => json.replace(new RegExp(`("(?:[^"\\\\]|\\\\.)*")|${pattern.source}`, 'g'), '$1')
  const json = removeOutsideStrings(removeOutsideStrings(text.trim(), COMMENT), TRAILING_COMMA)
  try {
    JSON.parse(json)
    return toPlainData(parseExactJson(json, parseNumber), undefined, { allowsBigInt: true })
  } catch {
    return text
  }
}

export async function compileSchema(source: unknown): Promise<CompiledSchema> {
  const schema = constrainGeneratedStrings(typeof source === 'string' ? parseSchemaText(source) : source, false) as object
  const { native: grammar } = await compileGrammar({ json_schema: schema, key_order: 'any' })
  return { grammar, members: listSeparateMembers(schema, grammar), json: JSON.stringify(schema) }
}
