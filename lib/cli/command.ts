// What the commands share: their options, their help and their exit codes.
import { parseArgs } from 'node:util'
import { getErrorMessage, TramlineError } from '../errors'

export const EXIT = { ok: 0, misfit: 1, usage: 2, model: 3, addon: 4, other: 5 }

const EXITS_BY_ERROR: [RegExp, number][] = [
  [/^ERR_(CONSTRAINT_DEAD_END|NO_CANDIDATE|MODEL_EVALUATION)$/, EXIT.other],
  [/^ERR_(INVALID|CONSTRAINT|PROMPT|TOKENIZER|CHAT|IMAGE|UNSUPPORTED)/, EXIT.usage],
  [/^ERR_(MODEL|CONTEXT)/, EXIT.model],
  [/^ERR_ADDON/, EXIT.addon],
]

export const exitCodeOf = (code: string): number => EXITS_BY_ERROR.find(([codes]) => codes.test(code))?.[1] ?? EXIT.other

export const usageError = (message: string) => new TramlineError('ERR_INVALID_OPTION', message)

export interface Option {
  help: string
  /** What its value is called in the help. Without one it is a switch. */
  takes?: string
  short?: string
  repeats?: true
}

export type Values<Options> = {
  [Name in keyof Options]?: Options[Name] extends { repeats: true } ? string[] : Options[Name] extends { takes: string } ? string : boolean
}

export interface Command {
  summary: string
  /** Gives the exit code. */
  main(args: string[]): Promise<number>
}

interface Definition<Options> {
  summary: string
  usage: string
  options: Options
  main(values: Values<Options>, positionals: string[]): Promise<number>
}

function parse(args: string[], options: Record<string, Option>) {
  const entries = Object.entries(options).map(
    ([name, { takes, short }]) => [name, { type: takes ? 'string' : 'boolean', multiple: true, ...(short && { short }) }] as const,
  )
  try {
    return parseArgs({ args, options: Object.fromEntries(entries), allowPositionals: true })
  } catch (error) {
    throw usageError(getErrorMessage(error))
  }
}

function helpLine([name, { help, takes, short }]: [string, Option]): string {
  return `  ${`${short ? `-${short}, ` : '    '}--${name} ${takes ?? ''}`.padEnd(26)}${help}`
}

export function defineCommand<Options extends Record<string, Option>>({ summary, usage, options, main }: Definition<Options>): Command {
  const all: Record<string, Option> = { ...options, help: { short: 'h', help: 'Show this help' } }
  return {
    summary,
    async main(args) {
      const { values, positionals } = parse(args, all)
      if (values.help) {
        console.log(`${summary}.\n\nUsage: tramline ${usage}\n\n${Object.entries(all).map(helpLine).join('\n')}`)
        return EXIT.ok
      }
      // Left alone, the parser would drop all but the last of two schemas.
      const given = Object.entries(values as Record<string, unknown[]>).map(([name, list]) => {
        if (all[name]?.repeats) return [name, list]
        if (list.length > 1) throw usageError(`--${name} is given ${list.length} times; give it once`)
        return [name, list[0]]
      })
      return main(Object.fromEntries(given) as Values<Options>, positionals)
    },
  }
}

export function toNumber(text: string | undefined, name: string): number | undefined {
  if (text === undefined) return undefined
  if (text.trim() === '' || !Number.isFinite(Number(text))) throw usageError(`--${name} takes a number, not "${text}"`)
  return Number(text)
}
