import { HUB_PREFIX, host } from '../host'
import { defineCommand, EXIT, usageError } from './command'

export const pull = defineCommand({
  summary: 'Download a model from the Hugging Face hub, and print its path',
  usage: 'pull hf:owner/repo[:quant]...\n\nA repository with no GGUF file is converted. HF_HOME sets the cache, and HF_TOKEN opens gated models.',
  options: {},

  async main(_values, models) {
    if (models.length === 0) throw usageError('name a model, such as hf:HuggingFaceTB/SmolLM2-360M-Instruct')
    for (const model of models) {
      const reference = model.startsWith(HUB_PREFIX) ? model.slice(HUB_PREFIX.length) : model
      console.log((await host.fetchModel(reference, { signal: new AbortController().signal, needsProjector: true })).modelPath)
    }
    return EXIT.ok
  },
})
