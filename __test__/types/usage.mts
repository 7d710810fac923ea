// Type-checked against the built package, never run.
import { compileGrammar, createSampler, type LlamaCompletionOptions, type LlamaContext, loadModel } from 'tramline'
import { z } from 'zod'

await using llm = await loadModel({ model: 'model.gguf', n_ctx: 512 }, (percent) => percent.toFixed())
const json_schema = z.object({ age: z.number() })

const { object } = await llm.completion({ prompt: 'a', json_schema }, ({ token }) => token.length)
object?.age.toFixed()
// @ts-expect-error The schema has no such key.
console.log(object?.name)

const stream = llm.stream({ messages: [{ role: 'user', content: 'a' }], response_format: { type: 'json_schema', json_schema: { schema: json_schema } } })
for await (const chunk of stream) {
  chunk.partial?.age?.toFixed()
  // @ts-expect-error A key may not have come yet.
  chunk.partial?.age.toFixed()
}
;(await stream.result).object?.age.toFixed()

const grammar = await compileGrammar({ json_schema: { type: 'integer' } })
grammar.matcher(llm.vocabulary)
await llm.completion({ prompt: 'a', grammar })
await llm.detokenize((await llm.tokenize('a')).tokens)
// @ts-expect-error Options have one spelling.
await llm.completion({ prompt: 'a', maxTokens: 1 })

const nested = z.object({ kind: z.enum(['cat', 'dog']), toys: z.array(z.object({ name: z.string() })) })
const typed = await llm.completion({ prompt: 'a', grammar: await compileGrammar({ json_schema: nested }) }, ({ partial }) => {
  partial?.toys?.[0]?.name?.trim()
  // @ts-expect-error An unfinished string is not yet one of the choices.
  console.log(partial?.kind satisfies 'cat' | 'dog' | undefined)
})
console.log(typed.object?.kind satisfies 'cat' | 'dog' | undefined)

const options: LlamaCompletionOptions = { messages: [], tools: [{ type: 'function', function: { name: 'f', parameters: nested } }], tool_choice: 'f' }
const context: LlamaContext = llm
;(await context.completion(options)).tool_calls?.[0]?.function.arguments.trim()
await context.completion({ ...options, prompt: context.getFormattedChat([]).prompt })
createSampler({ top_k: 5, vocabulary: llm.vocabulary }).sample(new Float32Array(1)).toFixed()

const { choice, probabilities } = await llm.classifyText({ text: 'a', choices: ['cat', 'dog'] })
console.log(choice satisfies 'cat' | 'dog', probabilities.dog.toFixed())
// @ts-expect-error An example's choice must be a label.
await llm.classifyText({ text: 'a', choices: { cat: 'A cat' }, examples: [{ text: 'b', choice: 'dog' }] })

const extraction = await llm.extractObject({ text: 'a', json_schema }, ({ fields }) => fields['/age']?.span)
console.log(extraction.object.age.toFixed(), extraction.fields['/age']?.confidence.toFixed())
