// Adapts the engine's descriptions of a model, a prompt and a benchmark to llama.node's shapes.
import { host } from '../host'
import type { BenchResult, Device, FormattedChat, LoadOptions, ModelInfo, TemplateAbilities } from '../types'
import type { ChatPrompt, ModelMetadata, TemplateCapabilities, TemplateSupport } from '../wire'

const toTemplateCaps = (capabilities: TemplateCapabilities): TemplateAbilities => ({
  tools: capabilities.lists_tools,
  toolCalls: capabilities.renders_tool_calls,
  systemRole: capabilities.has_system_role,
  parallelToolCalls: capabilities.renders_parallel_calls,
})

export function toModelInfo({ model }: ModelMetadata, { has_builtin_format, default_template, tool_template }: TemplateSupport): ModelInfo {
  const jinja = {
    default: default_template !== null,
    ...(default_template && { defaultCaps: toTemplateCaps(default_template) }),
    toolUse: tool_template !== null,
    ...(tool_template && { toolUseCaps: toTemplateCaps(tool_template) }),
  }
  return {
    desc: model.description,
    nEmbd: model.embedding_size,
    nParams: model.parameter_count,
    size: model.weight_bytes,
    is_recurrent: model.is_recurrent,
    is_hybrid: model.is_hybrid,
    chatTemplates: { llamaChat: has_builtin_format, jinja },
    metadata: model.metadata,
    isChatTemplateSupported: jinja.default || has_builtin_format,
  }
}

export function toDevice({ model: { devices, device_reason, kernels } }: ModelMetadata, options: LoadOptions): Device {
  const { name, noGpuReason } = host.getBuild()
  const isExplicit = options.n_gpu_layers === 0 || Boolean(options.devices?.length)
  return { type: devices.length > 0 ? 'gpu' : 'cpu', gpus: devices, reason: (!isExplicit && noGpuReason) || device_reason, build: name, kernels }
}

export const toSystemInfo = ({ thread_count, model }: ModelMetadata): string =>
  `system_info: n_threads = ${thread_count} | ${model.system_info}TRAMLINE_KERNELS = ${model.kernels ?? 'none'} | `

export function toFormattedChat({ prompt, chat_parser, media_paths, is_thinking_open, thinking_tags }: ChatPrompt, isJinja: boolean): FormattedChat {
  return {
    type: isJinja ? 'jinja' : 'llama-chat',
    chat_format: 0, generation_prompt: '', grammar: '', grammar_lazy: false, grammar_triggers: [], preserved_tokens: [],
    additional_stops: [],
    has_media: media_paths.length > 0,
    media_paths,
    prompt,
    chat_parser,
    thinking_forced_open: is_thinking_open,
    ...(thinking_tags && { thinking_start_tag: thinking_tags[0], thinking_end_tag: thinking_tags[1] }),
  }
}

export function toBenchResult(
  { context_size, batch_size, thread_count }: ModelMetadata,
  { flash_attn_type = 'auto', n_gpu_layers = -1 }: LoadOptions,
  { pp, tg, pl }: Pick<BenchResult, 'pp' | 'tg' | 'pl'>,
  [tPp = 0, tTg = 0]: number[],
): BenchResult {
  const getSpeed = (tokenCount: number, seconds: number) => tokenCount && (pl * tokenCount) / seconds
  return {
    nKvMax: context_size, nBatch: batch_size, nUBatch: batch_size, flashAttn: { auto: -1, off: 0, on: 1 }[flash_attn_type],
    isPpShared: false, nGpuLayers: n_gpu_layers, nThreads: thread_count, nThreadsBatch: thread_count,
    pp, tg, pl, nKv: pl * (pp + tg),
    tPp, speedPp: getSpeed(pp, tPp), tTg, speedTg: getSpeed(tg, tTg), t: tPp + tTg, speed: getSpeed(pp + tg, tPp + tTg),
  }
}
