import { existsSync } from 'node:fs'
import { compileGrammar } from '../grammar'
import { loadModel } from '../load'
import type { Chunk, CompletionOptions } from '../types'
import { defineCommand, EXIT, toNumber, usageError } from './command'
import { CONSTRAINT_OPTIONS, readConstraint } from './input'
import { beginPrompt } from './prompt'

export const run = defineCommand({
  summary: 'Answer a prompt, within a schema or grammar',
  usage: 'run --model MODEL [options] [PROMPT] [-]\n\nText on stdin follows the prompt, and - waits for it. Only the answer goes to stdout.',
  options: {
    model: { short: 'm', takes: 'MODEL', help: 'A GGUF file, or hf:owner/repo[:quant]' },
    image: { short: 'i', takes: 'FILE', repeats: true, help: 'A PNG, JPEG or WebP image for a vision model. Repeat it for each' },
    mmproj: { takes: 'FILE', help: "The model's vision projector, unless it comes from the model's hf: repository" },
    'image-max-tokens': { takes: 'N', help: 'Limits the resolution at which an image is read' },
    ...CONSTRAINT_OPTIONS,
    'json-layout': { takes: 'LAYOUT', help: 'single_line (the default), or any to let the model indent JSON' },
    'no-schema-in-prompt': { help: 'Do not describe the schema or the choices to the model' },
    system: { takes: 'TEXT', help: 'The system message' },
    raw: { help: 'Continue the prompt as it is, without the chat template' },
    temperature: { short: 't', takes: 'N', help: '0 always takes the likeliest token (default 0.8, or 0 with a constraint and no --seed)' },
    seed: { takes: 'N', help: 'Makes a run repeat' },
    'max-tokens': { short: 'n', takes: 'N', help: 'The most tokens to write' },
    close: { help: 'Steer to a valid ending as the tokens run out' },
    context: { takes: 'N', help: 'The size of the context in tokens (n_ctx)' },
    threads: { takes: 'N', help: 'The number of CPU threads' },
    'gpu-layers': { takes: 'N', help: 'Layers to put on a GPU. 0 uses the CPU' },
    stats: { help: 'Print the device and the speed to stderr' },
  } as const,

  async main(values, positionals) {
    const { model, system, raw } = values
    if (!model) throw usageError('name a model, such as --model hf:HuggingFaceTB/SmolLM2-360M-Instruct')
    if (raw && system !== undefined) throw usageError('--raw has no system message; put it into the prompt')
    const number = (name: 'temperature' | 'seed' | 'max-tokens' | 'context' | 'threads' | 'gpu-layers' | 'image-max-tokens') => toNumber(values[name], name)
    const sampling = { temperature: number('temperature'), seed: number('seed'), n_predict: number('max-tokens') }
    const json_layout = values['json-layout'] as CompletionOptions['json_layout']
    const loading = { model, n_ctx: number('context'), n_threads: number('threads'), n_gpu_layers: number('gpu-layers') }
    const vision = { mmproj: values.image ? values.mmproj : (false as const), image_max_tokens: number('image-max-tokens') }

    // A mistake in these should not cost a download.
    const constraint = await readConstraint(values)
    const grammar = constraint && (await compileGrammar(constraint))
    const missingImage = values.image?.find((path) => !existsSync(path))
    if (missingImage) throw usageError(`--image names ${missingImage}, which is not a file`)
    const pendingPrompt = await beginPrompt(positionals)
    const llm = await loadModel({ ...loading, ...vision })
    const prompt = await pendingPrompt.getText()
    const messages = [...(system === undefined ? [] : [{ role: 'system', content: system }]), { role: 'user', content: prompt }]

    // A program that reads constrained text gets all of it or none.
    const streams = !grammar || process.stdout.isTTY
    process.stdout.once('error', () => llm.stopCompletion())
    const result = await llm.completion(
      { ...(raw ? { prompt } : { messages }), media_paths: values.image, ...sampling, grammar, json_layout, schema_in_prompt: !values['no-schema-in-prompt'], on_limit: values.close ? 'close' : undefined },
      streams ? ({ delta }: Chunk) => process.stdout.write(delta.content) : undefined,
    )
    pendingPrompt.assertComplete()
    if (result.interrupted) return EXIT.ok
    const isCut = !result.complete
    if (streams || !isCut) process.stdout.write(`${streams ? '' : result.content}${result.content.endsWith('\n') ? '' : '\n'}`)

    if (values.stats) {
      const { prompt_n, prompt_ms, predicted_n, predicted_ms } = result.timings
      const { type, reason } = llm.device
      console.error(`Read ${prompt_n} tokens in ${prompt_ms.toFixed(1)} ms and wrote ${predicted_n} in ${predicted_ms.toFixed(1)} ms, on the ${type.toUpperCase()}: ${reason}.`)
    }
    const remedy = result.finish_reason === 'repetition' ? 'it repeated itself, so bound its length or raise --temperature' : result.context_full ? "shorten the prompt, or raise --context up to the model's trained length" : 'raise --max-tokens'
    const closeHint = grammar && !values.close ? ' or add --close' : ''
    if (isCut) console.error(`tramline: the answer was cut short after ${result.tokens_predicted} tokens; ${remedy}${closeHint}`)
    return isCut ? EXIT.misfit : EXIT.ok
  },
})
