#!/usr/bin/env node
import '../node/host'
import { getErrorMessage, TramlineError } from '../errors'
import { VERSION } from '../node/packages'
import { check } from './check'
import { type Command, EXIT, exitCodeOf, usageError } from './command'
import { doctor } from './doctor'
import { pull } from './pull'
import { run } from './run'

const COMMANDS = new Map<string, Command>(Object.entries({ run, check, pull, doctor }))

const HELP = `Usage: tramline <command> [options]

${[...COMMANDS].map(([name, { summary }]) => `  ${name.padEnd(8)}${summary}`).join('\n')}

tramline <command> --help lists a command's options, and tramline --version gives the version.

Exit codes:
  ${EXIT.ok}  Done
  ${EXIT.misfit}  The text does not fit, or the answer was cut short
  ${EXIT.usage}  A wrong option, input or constraint
  ${EXIT.model}  The model could not be fetched or loaded
  ${EXIT.addon}  The native addon did not load
  ${EXIT.other}  Any other failure`

async function main([name, ...args]: string[]): Promise<number> {
  if (name === '--help' || name === '-h' || name === '--version') {
    console.log(name === '--version' ? VERSION : HELP)
    return EXIT.ok
  }
  const command = COMMANDS.get(name ?? '')
  if (!command) throw usageError(`${name ? `there is no command ${name}` : 'name a command'}\n\n${HELP}`)
  return command.main(args)
}

// A reader such as `head` may have all that it wants. The command goes on, so that its exit code is right.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code === 'EPIPE') return
  console.error(`tramline: the output could not be written: ${error.message}`)
  process.exit(EXIT.other)
})

main(process.argv.slice(2)).then(
  (code) => (process.exitCode = code),
  (error) => {
    const code = error instanceof TramlineError ? error.code : 'ERR_INTERNAL'
    console.error(`tramline: ${code}: ${getErrorMessage(error)}`)
    process.exitCode = exitCodeOf(code)
  },
)
