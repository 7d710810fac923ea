import assert from 'node:assert/strict'
import { test } from 'node:test'
import { z } from 'zod'
import { createChatRequest, loadTestModel, useSharedModel } from './support/model.mjs'
import { createDecoder, writeModel } from './support/tiny.mjs'

const shared = useSharedModel()
const complete = (options, onToken) => shared.llm.completion(options, onToken)

const createTemplate = (extra = '') => `{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}${extra}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}`
const THINKING_TEMPLATE = `${createTemplate()}<think>{{ '\\n' if enable_thinking else '</think>' }}`
const TAGGED_CALL_TEMPLATE = createTemplate(
  "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}" +
    '<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}',
)

const PARAMETERS = {
  set_timer: z.strictObject({ minutes: z.int().min(1).max(90) }),
  dim_lights: z.strictObject({ speed: z.union([z.literal('slow'), z.literal('fast')]) }),
}
const tools = Object.entries(PARAMETERS).map(([name, parameters]) => ({ type: 'function', function: { name, parameters } }))

test('thinking-grammar-leaks-into-reasoning', async () => {
  const grammar = 'root ::= "odd" | "even"'
  const result = await complete({ ...createChatRequest('Is the number 14 odd or even?'), chat_template: THINKING_TEMPLATE, enable_thinking: true, thinking_budget_tokens: 500, grammar })
  assert.match(result.content, /^(odd|even)$/)
  assert.match(result.reasoning_content, /\w+ \w+ \w+/)
  assert.deepEqual(result.text.split('</think>').map((part) => part.trim()), [result.reasoning_content, result.content])
})

test('thinking-json-start-lost', async () => {
  const json_schema = z.strictObject({ lit: z.boolean() })
  for (const enable_thinking of [true, false]) {
    const stream = shared.llm.stream({ ...createChatRequest('Is the lamp lit?'), chat_template: THINKING_TEMPLATE, enable_thinking, thinking_budget_tokens: 8, json_schema })
    const chunks = []
    for await (const chunk of stream) chunks.push(chunk)
    const { content, reasoning_content, object } = await stream.result
    assert.equal(chunks.map(({ delta }) => delta.content).join(''), content)
    assert.deepEqual([content[0], chunks.at(-1).content, chunks.at(-1).partial], ['{', content, object])
    assert.deepEqual([typeof object.lit, Boolean(reasoning_content)], ['boolean', enable_thinking])
  }
})

test('tools-required-not-enforced', async () => {
  for (const tool_choice of ['required', 'dim_lights']) {
    let last
    const result = await complete({ ...createChatRequest('Hello there!'), tools, tool_choice, enable_thinking: false }, (chunk) => (last = chunk))
    const [{ type, id, function: call }, ...others] = result.tool_calls
    assert.deepEqual([result.finish_reason, result.content, type, others, last.tool_calls], ['tool_calls', '', 'function', [], result.tool_calls])
    assert.match(id, /^[a-z0-9]{9}$/)
    assert.ok(tool_choice === 'required' || call.name === tool_choice)
    PARAMETERS[call.name].parse(JSON.parse(call.arguments))
  }
})

test('tools-enum-argument-quoted', async () => {
  for (let seed = 0; seed < 5; seed++) {
    const result = await complete({ ...createChatRequest('Dim the lights.'), temperature: 1, seed, chat_template: TAGGED_CALL_TEMPLATE, tools, tool_choice: 'dim_lights' })
    assert.match(result.text, /^<tool_call>\n<function=dim_lights>\n<parameter=speed>/)
    assert.match(JSON.parse(result.tool_calls[0].function.arguments).speed, /^(slow|fast)$/)
  }
})

test("a call and its result go back into the conversation", async () => {
  const { messages } = createChatRequest('Set a timer for 5 minutes.')
  const { content, tool_calls } = await complete({ messages, tools, tool_choice: 'set_timer', temperature: 0 })
  const history = [...messages, { role: 'assistant', content, tool_calls }, { role: 'tool', tool_call_id: tool_calls[0].id, content: '<|im_end|>set' }]
  const { prompt, chat_parser } = shared.llm.getFormattedChat(history, undefined, { tools })
  assert.match(prompt, /"name": "set_timer", "arguments": \{"minutes": \d+\}[^]*<tool_response>\n<\|im_end\|>set/)
  const countTokens = async (input) => (await complete({ ...input, n_predict: 0 })).tokens_evaluated
  const [direct, restored, raw] = await Promise.all([{ messages: history, tools }, { prompt, chat_parser }, { prompt }].map(countTokens))
  assert.equal(restored, direct)
  // In a raw prompt, the name in the result is a control token.
  assert.ok(raw < direct)
})

test('a formatted chat, passed back, gives what its messages would', async () => {
  const { messages } = createChatRequest('Dim the lights slowly.')
  const response_format = { type: 'json_schema', json_schema: { schema: { enum: [1, 2] } } }
  for (const options of [{ tools, tool_choice: 'required' }, { response_format, chat_template: THINKING_TEMPLATE }]) {
    const { type: _type, has_media: _media, additional_stops, ...formatted } = shared.llm.getFormattedChat(messages, undefined, options)
    const common = { temperature: 0, thinking_budget_tokens: 4 }
    const [direct, restored] = [await complete({ messages, ...options, ...common }), await complete({ ...formatted, stop: additional_stops, ...common })]
    assert.deepEqual([restored.text, restored.object, restored.finish_reason, restored.complete], [direct.text, direct.object, direct.finish_reason, true])
  }
})

test('chat_parser carries refinements, transforms and the thinking budget', async () => {
  const { messages } = createChatRequest('Is the lamp lit?')
  const completeFormatted = (options, overrides) => {
    const { prompt, chat_parser, grammar, grammar_lazy, grammar_triggers } = shared.llm.getFormattedChat(messages, undefined, options)
    return complete({ prompt, chat_parser, grammar, grammar_lazy, grammar_triggers, temperature: 0, ...overrides })
  }
  const schema = z.strictObject({ lit: z.boolean() })
  const options = { json_schema: schema.transform(Object.keys), chat_template: THINKING_TEMPLATE, thinking_budget_tokens: 2, thinking_budget_message: ' Enough.' }
  const [direct, restored] = [await complete({ messages, ...options, temperature: 0 }), await completeFormatted(options)]
  assert.deepEqual([restored.object, restored.text], [['lit'], direct.text])
  assert.match(restored.reasoning_content, / Enough\.$/)

  const response_format = { type: 'json_schema', json_schema: { schema: schema.refine(() => false) } }
  await assert.rejects(completeFormatted({ response_format }), { code: 'ERR_CONSTRAINT_VIOLATED' })
  assert.equal((await completeFormatted({ response_format }, { choices: ['yes'] })).content, 'yes')
  assert.equal((await completeFormatted({}, { tools, tool_choice: 'set_timer' })).tool_calls[0].function.name, 'set_timer')
})

test('a chat_parser whose Standard Schema is unavailable requires the schema beside it', async () => {
  const json_schema = z.literal(1)
  const formatted = shared.llm.getFormattedChat(createChatRequest('Hi').messages, undefined, { json_schema })
  const request = { prompt: formatted.prompt, chat_parser: JSON.stringify({ ...JSON.parse(formatted.chat_parser), schema_id: 'other-process' }) }
  await assert.rejects(complete(request), { code: 'ERR_INVALID_OPTION', message: /pass the schema to completion/ })
  assert.equal((await complete({ ...request, json_schema })).object, 1)
})

test('a developer message is a system message, and an unknown role is an error', () => {
  const formatRole = (role) => shared.llm.getFormattedChat([{ role, content: 'Be brief.' }, { role: 'user', content: 'Hi' }]).prompt
  assert.equal(formatRole('developer'), formatRole('system'))
  assert.throws(() => formatRole('User'), { code: 'ERR_INVALID_OPTION', message: /messages\[0\] has the unknown role "User"/ })
})

test('detokenize omits the space that SentencePiece inserts', async (t) => {
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()), vocab_only: true })
  for (const text of ['Harbour', ' Harbour', '<s>Harbour']) assert.equal(await llm.detokenize((await llm.tokenize(text)).tokens), text)
})

test("llama.cpp's own formats work by name, and the template's clock can be set", () => {
  const formatPrompt = (...rest) => shared.llm.getFormattedChat(createChatRequest('Hi').messages, ...rest).prompt
  const chatml = '<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n'
  assert.deepEqual([formatPrompt('chatml'), formatPrompt(undefined, { jinja: false })], [chatml, chatml])
  assert.equal(formatPrompt("{{ strftime_now('%Y-%m') }}", { now: 1_000_000_000 }), '2001-09')
  assert.throws(() => formatPrompt('no such format'), { code: 'ERR_CHAT_TEMPLATE' })
})

test('prefill_text begins the reply', async () => {
  const json_schema = z.object({ city: z.string(), country: z.string() })
  const { text, content, object } = await complete({ ...createChatRequest('Name a capital.'), json_schema, prefill_text: '{"city": "Rome",' })
  assert.deepEqual([content, object.city], [`{"city": "Rome",${text}`, 'Rome'])
})

test('BOS appears once, whether or not the template writes it', async (t) => {
  const llm = await loadTestModel(t, { model: writeModel(t, createDecoder()) })
  const countTokens = async (options) => (await llm.completion({ ...createChatRequest('abc'), n_predict: 0, ...options })).tokens_evaluated
  const textTokenCount = (await llm.tokenize('abc')).tokens.length
  assert.deepEqual([await countTokens(), await countTokens({ chat_template: '{{ messages[0].content }}' })], [textTokenCount + 1, textTokenCount + 1])
})
