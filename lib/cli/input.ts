// Texts and constraints from files and from standard input.
import { createReadStream } from 'node:fs'
import { buffer } from 'node:stream/consumers'
import type { ConstraintOptions } from '../constraint'
import { getErrorMessage } from '../errors'
import { type Option, usageError, type Values } from './command'

export const STDIN = '-'

export const nameOf = (path: string): string => (path === STDIN ? 'stdin' : path)

let hasReadStdin = false

/** The decoder drops a byte order mark. */
export async function readText(path: string): Promise<string> {
  if (path === STDIN && hasReadStdin) throw usageError('stdin can give only one input; put the other into a file')
  hasReadStdin ||= path === STDIN
  const bytes = await buffer(path === STDIN ? process.stdin : createReadStream(path)).catch((error: unknown) => {
    throw usageError(`${nameOf(path)} cannot be read: ${getErrorMessage(error)}`)
  })
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes)
  } catch {
    throw usageError(`${nameOf(path)} is in another encoding, such as UTF-16 or Windows-1252; save it as UTF-8`)
  }
}

/** A file's text without what editors and shells add: Windows line ends, and the last line break. */
export const asTyped = (text: string): string => text.replaceAll('\r\n', '\n').replace(/\n$/, '')

export const CONSTRAINT_OPTIONS = {
  schema: { short: 's', takes: 'FILE', help: 'A JSON Schema. A value that begins with { is the schema itself' },
  'extra-keys': { help: 'Allow keys that the schema allows but does not name' },
  'key-order': { takes: 'ORDER', help: 'Which keys keep their declared order: required (the default), declared or any' },
  grammar: { short: 'g', takes: 'FILE', help: 'A GBNF grammar' },
  ebnf: { takes: 'FILE', help: 'An EBNF grammar' },
  lark: { takes: 'FILE', help: 'A Lark grammar' },
  'start-rule': { takes: 'NAME', help: "The grammar's first rule" },
  regex: { takes: 'PATTERN', help: 'A regular expression' },
  choice: { takes: 'TEXT', repeats: true, help: 'One allowed text. Repeat it for each' },
} as const satisfies Record<string, Option>

/** Gives nothing if no such option is set. */
export async function readConstraint(values: Values<typeof CONSTRAINT_OPTIONS>): Promise<ConstraintOptions | undefined> {
  const read = (path: string | undefined) => (path === undefined ? undefined : readText(path))
  const options = {
    json_schema: values.schema?.trimStart().startsWith('{') ? values.schema : await read(values.schema),
    extra_keys: values['extra-keys'],
    key_order: values['key-order'] as ConstraintOptions['key_order'],
    grammar: await read(values.grammar),
    ebnf: await read(values.ebnf),
    lark: await read(values.lark),
    start_rule: values['start-rule'],
    regex: values.regex,
    choices: values.choice,
  }
  return Object.values(options).some((value) => value !== undefined) ? options : undefined
}
