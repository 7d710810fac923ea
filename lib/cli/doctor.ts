import { availableParallelism, cpus, totalmem } from 'node:os'
import { BuildInfo, getBackendDevicesInfo } from '../info'
import { estimateMemory, loadModel } from '../load'
import { chooseBuild } from '../node/builds'
import { VERSION } from '../node/packages'
import { defineCommand, EXIT, toNumber, usageError } from './command'

const gibibytes = (bytes: number) => `${(bytes / 2 ** 30).toFixed(1)} GiB`

/** Each line is printed as soon as it is known, so that a failure comes with all before it. */
const show = (name: string, value: string) => console.log(`${name.padEnd(11)}${value}`)

/** Returns whether the model fits in the memory that is available. */
async function showMemory(model: string, n_ctx: number | undefined): Promise<boolean> {
  const { total_bytes, gpu_bytes, weight_bytes, context_bytes, available_bytes } = await estimateMemory({ model, n_ctx })
  const formatSize = (bytes: number) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : gibibytes(bytes))
  const gpuPart = gpu_bytes > 0 ? `, ${formatSize(gpu_bytes)} of it on the GPU` : ''
  show('Memory', `${formatSize(total_bytes)} with a full context${gpuPart}: weights ${formatSize(weight_bytes)}, context ${formatSize(context_bytes)}`)
  const fits = total_bytes - gpu_bytes <= (available_bytes ?? Infinity)
  if (available_bytes !== null) show('Available', `${formatSize(available_bytes)}${fits ? '' : ', which is too little; lower --context, or use a smaller model or quantization'}`)
  return fits
}

async function tryModel(model: string): Promise<void> {
  const llm = await loadModel({ model, n_ctx: 256, mmproj: false })
  const { type, gpus, reason, kernels } = llm.device
  show('Model', llm.getModelInfo().desc)
  show('Runs on', `${type === 'gpu' ? gpus.join(', ') : `the CPU, with ${kernels ?? "llama.cpp's"} kernels`}: ${reason}`)
  const { timings } = await llm.completion({ prompt: 'Once upon a time', n_predict: 32, ignore_eos: true, temperature: 0, speculative: false })
  show('Speed', `${timings.predicted_per_second.toFixed(0)} tokens a second, without drafts`)
}

export const doctor = defineCommand({
  summary: 'Show which binary and devices this machine uses, and why',
  usage: 'doctor [--model MODEL [--context N]]',
  options: {
    model: { short: 'm', takes: 'MODEL', help: "Also estimate this model's memory and, if it fits, load it and time it" },
    context: { takes: 'N', help: 'The size of the context in tokens (n_ctx), for the estimate' },
  } as const,

  async main({ model, context }, positionals) {
    if (positionals.length > 0) throw usageError('doctor takes no argument; name a model with --model')
    show('Tramline', VERSION)
    show('Runtime', `Node ${process.versions.node} on ${process.platform}-${process.arch}`)
    show('Machine', `${cpus()[0]?.model.trim() ?? 'An unknown processor'}, ${availableParallelism()} threads, ${gibibytes(totalmem())}`)

    const { addon, name, noGpuReason, skippedPackageErrors = [] } = chooseBuild()
    show('Build', `${name}, with llama.cpp ${BuildInfo.number}`)
    for (const problem of skippedPackageErrors) show('Not used', problem)
    const gpus = (await getBackendDevicesInfo()).filter(({ type }) => type.endsWith('gpu'))
    for (const { deviceName, maxMemorySize } of gpus) show('GPU', `${deviceName}, ${gibibytes(maxMemorySize)}`)
    if (gpus.length === 0) show('GPU', `none: ${noGpuReason ?? addon.getNoGpuReason()}`)

    if (model && (await showMemory(model, toNumber(context, 'context')))) await tryModel(model)
    return EXIT.ok
  },
})
