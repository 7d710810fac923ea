import { compileGrammar } from '../grammar'
import { defineCommand, EXIT, usageError } from './command'
import { asTyped, CONSTRAINT_OPTIONS, nameOf, readConstraint, readText, STDIN } from './input'
import { describeMisfit } from './misfit'

export const check = defineCommand({
  summary: 'Check that a model could write a text, and show where it could not',
  usage: 'check CONSTRAINT [FILE...]\n\nIt needs no model. With no file and no --text it reads stdin.',
  options: { ...CONSTRAINT_OPTIONS, text: { takes: 'TEXT', help: 'The text itself, taken exactly' } } as const,

  async main(values, positionals) {
    const constraint = await readConstraint(values)
    if (!constraint) throw usageError('give a constraint: --schema, --grammar, --ebnf, --lark, --regex or --choice')
    const grammar = await compileGrammar(constraint)

    let code = EXIT.ok
    async function report(name: string, readings: string[]): Promise<void> {
      if (readings.some((text) => grammar.accepts(text))) return console.log(`${name}: fits`)
      console.log(`${name}:${await describeMisfit(grammar, readings)}`)
      code = EXIT.misfit
    }

    if (values.text !== undefined) await report('text', [values.text])
    for (const path of positionals.length === 0 && values.text === undefined ? [STDIN] : positionals) {
      const text = await readText(path)
      // A grammar may or may not want the line ends as they are.
      await report(nameOf(path), [...new Set([asTyped(text), text.replaceAll('\r\n', '\n'), text])])
    }
    return code
  },
})
