// The AI SDK's call options as a completion's.
import type { LanguageModelV3CallOptions, LanguageModelV3FilePart, LanguageModelV3Message, LanguageModelV3ToolResultOutput } from '@ai-sdk/provider'
import { TramlineError } from '../errors'
import { createMediaError } from '../llama-node/options'
import type { ChatMessage, CompletionOptions, MessagePart, Tool, ToolCall } from '../types'

type Part = Exclude<LanguageModelV3Message['content'], string>[number]

function textOf(part: { type: string; text?: string; mediaType?: string }): string {
  if (part.type !== 'text') throw createMediaError(`a ${part.mediaType ?? part.type} part`)
  return part.text ?? ''
}

/** A string is base64. */
const toImagePart = ({ data }: LanguageModelV3FilePart): MessagePart => ({ type: 'image', image: typeof data === 'string' ? `data:;base64,${data}` : data })

const isImage = (part: Part): part is LanguageModelV3FilePart => part.type === 'file' && /^image(\/|$)/.test(part.mediaType)

function toResultText(output: LanguageModelV3ToolResultOutput): string {
  switch (output.type) {
    case 'text':
    case 'error-text':
      return output.value
    case 'json':
    case 'error-json':
      return JSON.stringify(output.value)
    case 'execution-denied':
      return output.reason ?? 'The call was denied.'
    case 'content':
      return output.value.map(textOf).join('\n')
  }
}

/** One message may become several, as each tool result is its own. */
function toMessages({ role, content }: LanguageModelV3Message): ChatMessage[] {
  if (typeof content === 'string') return [{ role, content }]
  if (role === 'user' && content.some(isImage))
    return [{ role, content: content.map((part: Part) => (isImage(part) ? toImagePart(part) : { type: 'text', text: textOf(part) })) }]
  const [texts, thoughts, calls, results]: [string[], string[], ToolCall[], ChatMessage[]] = [[], [], [], []]
  for (const part of content as Part[]) {
    if (part.type === 'reasoning') thoughts.push(part.text)
    else if (part.type === 'tool-call') calls.push({ type: 'function', id: part.toolCallId, function: { name: part.toolName, arguments: JSON.stringify(part.input ?? {}) } })
    else if (part.type === 'tool-result') results.push({ role: 'tool', tool_call_id: part.toolCallId, name: part.toolName, content: toResultText(part.output) })
    // An approval is for a provider that runs tools itself.
    else if (part.type !== 'tool-approval-response') texts.push(textOf(part))
  }
  if (role === 'tool') return results
  const extras = { ...(thoughts.length > 0 && { reasoning_content: thoughts.join('') }), ...(calls.length > 0 && { tool_calls: calls }) }
  return [{ role, content: texts.join('\n'), ...extras }, ...results]
}

function toTool(tool: NonNullable<LanguageModelV3CallOptions['tools']>[number]): Tool {
  if (tool.type !== 'function') throw new TramlineError('ERR_UNSUPPORTED', `the tool ${tool.id} belongs to another provider; define it with tool()`)
  return { type: 'function', function: { name: tool.name, description: tool.description, parameters: tool.inputSchema } }
}

export function toCompletionOptions(call: LanguageModelV3CallOptions): CompletionOptions {
  const { responseFormat: format, tools, toolChoice: choice } = call
  // Version 7 of the SDK has this option.
  const { reasoning = 'provider-default' } = call as { reasoning?: string }
  return {
    messages: call.prompt.flatMap(toMessages),
    json_schema: format?.type === 'json' ? (format.schema ?? {}) : undefined,
    ...(tools?.length && {
      tools: tools.map(toTool),
      tool_choice: choice?.type === 'tool' ? { type: 'function', function: { name: choice.toolName } } : choice?.type,
    }),
    n_predict: call.maxOutputTokens,
    temperature: call.temperature,
    top_p: call.topP,
    top_k: call.topK,
    penalty_present: call.presencePenalty,
    penalty_freq: call.frequencyPenalty,
    stop: call.stopSequences,
    seed: call.seed,
    ...(reasoning !== 'provider-default' && { enable_thinking: reasoning !== 'none' }),
    ...call.providerOptions?.tramline,
    signal: call.abortSignal,
  }
}
