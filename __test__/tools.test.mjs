import assert from 'node:assert/strict'
import { test } from 'node:test'
import { z } from 'zod'
import { createChatRequest, useSharedModel } from './support/model.mjs'

const shared = useSharedModel()

const createTools = (parameters) => [{ type: 'function', function: { name: 'set_timer', description: 'Sets a timer', parameters } }]
const createRequest = (tools) => ({ ...createChatRequest('Set a timer for 7 minutes.'), tools, tool_choice: 'required', n_predict: 80 })

test("a tool's refinement is checked, with messages and with a formatted chat", async () => {
  const createSchema = (isValid) => z.object({ minutes: z.literal(7).refine(isValid, 'must be even') })
  const { tool_calls } = await shared.llm.completion(createRequest(createTools(createSchema(() => true))))
  assert.deepEqual(JSON.parse(tool_calls[0].function.arguments), { minutes: 7 })

  const { messages, tools, tool_choice, ...options } = createRequest(createTools(createSchema((minutes) => minutes % 2 === 0)))
  const { prompt, chat_parser } = shared.llm.getFormattedChat(messages, undefined, { tools, tool_choice })
  for (const input of [{ messages, tools, tool_choice }, { prompt, chat_parser }]) {
    const expected = { code: 'ERR_CONSTRAINT_VIOLATED', message: /set_timer .*#\/minutes: must be even/, text: /"minutes":\s*7/ }
    await assert.rejects(shared.llm.completion({ ...input, ...options }), expected)
  }
})

test('a stop string in the markup of a call does not lose the call', async () => {
  const result = await shared.llm.completion({ ...createRequest(createTools(z.object({ minutes: z.literal(7) }))), stop: ['</tool_call>', '\n'] })
  assert.deepEqual([result.tool_calls.length, result.finish_reason, result.complete], [1, 'tool_calls', true])
})

test('a tool result in the generic format is followed by an answer without markup', async () => {
  const tools = createTools(z.object({ minutes: z.int() }))
  const call = { id: 'a', type: 'function', function: { name: 'set_timer', arguments: '{"minutes": 7}' } }
  const history = [{ role: 'assistant', tool_calls: [call] }, { role: 'tool', tool_call_id: 'a', content: 'The timer is set.' }]
  const request = createRequest(tools)
  const { content, tool_calls } = await shared.llm.completion({ ...request, messages: [...request.messages, ...history], tool_choice: 'none' })
  assert.equal(tool_calls, undefined)
  assert.match(content, /timer/i)
  assert.doesNotMatch(content, /<\/?tool_/)
})
