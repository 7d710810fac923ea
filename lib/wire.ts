// Generated from the Rust types by src/host/typescript.rs. Do not edit.

export type ActiveRequest = { id: number, kind: RequestKind, status: RequestStatus, usage: Usage, };

export type Adapter = { path: string, scaled?: number, };

/**
 * `pl` sequences each prefill `pp` tokens and then decode `tg`, in `nr` repetitions.
 */
export type Bench = { pp: number, tg: number, pl: number, nr: number, };

export type Bias = number | boolean;

export type CacheType = "f16" | "f32" | "q8_0" | "q4_0" | "q4_1" | "iq4_nl" | "q5_0" | "q5_1";

/**
 * An update of one call. Its `arguments` are only the new text.
 */
export type CallDelta = { index: number, id: string, name: string,
/**
 * JSON text.
 */
arguments: string, };

export type ChatOptions = { chat_template: string | null, chat_template_kwargs: { [key in string]: JsonValue },
/**
 * False uses llama.cpp's built-in format for the template.
 */
jinja: boolean | null, add_generation_prompt: boolean | null,
/**
 * Seconds since 1970, as a number or as text.
 */
now: JsonValue | null,
/**
 * False keeps the description of a schema or of choices out of the prompt.
 */
schema_in_prompt: boolean | null, tools: Array<JsonValue> | null, tool_choice: JsonValue | null, parallel_tool_calls: boolean | null, enable_thinking: boolean | null,
/**
 * `'none'` leaves the thinking in `content`, unless a constraint, tools or a budget require it to be separate.
 */
reasoning_format: ReasoningFormat | null,
/**
 * Leaves thinking and tool calls in the content, unconstrained.
 */
force_pure_content: boolean,
/**
 * A negative number is no limit.
 */
thinking_budget_tokens: number | null,
/**
 * Appended to the thinking when the budget ends it.
 */
thinking_budget_message: string,
/**
 * This and the next two describe the thinking where the template does not.
 */
thinking_start_tag: string | null, thinking_end_tag: string | null, thinking_forced_open: boolean, };

/**
 * Messages rendered as text.
 */
export type ChatPrompt = { prompt: string,
/**
 * Carries the messages and the chat options. Pass it to `completion` with the prompt.
 */
chat_parser: string,
/**
 * The URLs of the image parts.
 */
media_paths: Array<string>, is_thinking_open: boolean,
/**
 * The start and end tags, if thinking is enabled.
 */
thinking_tags: [string, string] | null, };

export type Command = { "complete": CompletionRequest } | { "score": ScoringRequest } | { "embed": { texts: Array<string>, embd_normalize: number, } } | { "rank": { query: string, documents: Array<string>, } } | { "bench": Bench } | { "load_session": string } | { "save_session": string } | { "load_ngram_cache": string } | { "save_ngram_cache": string } | { "set_concurrency": number } | { "set_adapters": Array<Adapter> } | { "set_projector": ProjectorOptions | null } | "clear_cache";

export type CompletionRequest = {
/**
 * Raw text, in which the names of control tokens count as those tokens. Give this or `messages`.
 */
prompt: string | null, messages: Array<JsonValue> | null,
/**
 * Images, as paths or data URLs, for the prompt's `<__media__>` markers or for the last user message.
 */
media_paths: Array<string>, chat: ChatOptions,
/**
 * From `getFormattedChat`, to go with its prompt.
 */
chat_parser: string | null,
/**
 * The start of the reply.
 */
prefill_text: string,
/**
 * Raw text for classifier-free guidance, with `cfg_scale`.
 */
negative_prompt: string | null, constraint: ConstraintOptions,
/**
 * Whether a JSON answer may have line breaks. The default is `single_line`, unless the prompt has images or shows another layout.
 */
json_layout: JsonLayout | null,
/**
 * `None` is greedy under a constraint, and otherwise has the default of each option.
 */
sampling: SamplingOptions | null,
/**
 * The maximum number of tokens to generate. -1 is no limit.
 */
n_predict: number | null,
/**
 * The same as `n_predict`.
 */
max_tokens: number | null,
/**
 * `'close'` forces a valid ending on constrained text before the tokens run out.
 */
on_limit: OnLimit,
/**
 * False lets constrained text repeat itself up to the token limit.
 */
stop_on_repetition: boolean | null, stop: Array<string>,
/**
 * The names of control tokens that appear in the text.
 */
preserved_tokens: Array<string>,
/**
 * How many of the most probable tokens to report at each position.
 */
n_probs: number, extraction: ExtractionOptions | null, speculative: boolean | null, files: StateFiles,
/**
 * Whether each delta ends the current step, so that the host gets it at once.
 */
stream: boolean, };

export type ConstraintOptions = {
/**
 * GBNF text.
 */
grammar: string | null,
/**
 * Leaves the text unconstrained until one of `grammar_triggers` appears.
 */
grammar_lazy: boolean | null, grammar_triggers: Array<Trigger> | null,
/**
 * A schema, or a string that holds its JSON text.
 */
json_schema: JsonValue | null, response_format: ResponseFormat | null, regex: string | null, lark: string | null,
/**
 * EBNF in the notation of the Go specification.
 */
ebnf: string | null, start_rule: string | null, choices: Array<string> | null,
/**
 * Allows every key that the schema allows, and not only those that it names.
 */
extra_keys: boolean | null,
/**
 * Which keys of an object must keep their declared order. The default is `required`.
 */
key_order: KeyOrder | null, mask_cache_size: number | null, };

export type Delta = { reasoning: string, content: string, calls: Array<CallDelta>,
/**
 * The total number of complete calls so far. It can increase in a delta that is otherwise empty.
 */
finished_call_count: number, };

/**
 * A completion yields any number of `delta` events and then `finish`. Another command yields `done`.
 * Either may end with `error` instead.
 */
export type Event = { "type": "delta", id: number, delta: OutputDelta, } | { "type": "finish", id: number, finish: Finish, usage: Usage, } | { "type": "done", id: number, values: Array<number>, } | { "type": "error", id: number, error: SerializedError, } | { "type": "status_changed" };

/**
 * The constraint must be a JSON Schema. The reply has no thinking, and each of its tokens is scored.
 */
export type ExtractionOptions = {
/**
 * Each free string is a run of these, whose first and last are not whitespace. `None` leaves strings free.
 */
source_segments: Array<string> | null,
/**
 * Ends the output with the comma or brace after the first member of the root object.
 */
is_single_member: boolean,
/**
 * Ends the output, incomplete, if the start of a copied value is less probable than this.
 */
min_log_probability: number | null,
/**
 * Whether a value's first token is scored only against `null`, for a model that prefers other forms than JSON.
 */
is_start_renormalized: boolean, };

export type Finish = { reason: FinishReason,
/**
 * Whether the text is whole, and so satisfies the constraint if there is one.
 */
is_complete: boolean,
/**
 * Whether the content is JSON that was validated against the schema.
 */
is_json: boolean, stop_string: string | null, };

export type FinishReason = "stop" | "length" | "context_full" | "repetition" | "tool_calls" | "abort";

export type FlashAttention = "auto" | "on" | "off";

export type JsonLayout = "single_line" | "any";

export type JsonValue = number | string | boolean | Array<JsonValue> | { [key in string]: JsonValue } | null;

/**
 * Which keys of an object must keep their declared order.
 */
export type KeyOrder = "required" | "declared" | "any";

export type LoadOptions = { model: string, model_draft: string | null,
/**
 * 0 is the length that the model was trained for.
 */
n_ctx: number | null,
/**
 * Drops the middle of a text that outgrows the context, and flags the result as `truncated`.
 */
ctx_shift: boolean, n_batch: number | null, n_ubatch: number | null,
/**
 * How many completions run at once.
 */
n_parallel: number | null,
/**
 * 0 is the default.
 */
n_threads: number | null,
/**
 * A hexadecimal mask such as `0xfc`, or a list such as `0-3,6`.
 */
cpu_mask: string, cpu_strict: boolean,
/**
 * A negative number is all layers.
 */
n_gpu_layers: number | null,
/**
 * Names from `getBackendDevicesInfo`.
 */
devices: Array<string>, n_cpu_moe: number, use_mmap: boolean | null, use_mlock: boolean,
/**
 * Leaves the weights as they are in the file, and all arithmetic to llama.cpp.
 */
no_extra_bufts: boolean,
/**
 * The instruction set for Tramline's kernels, instead of the fastest.
 */
kernels: string | null, flash_attn_type: FlashAttention, cache_type_k: CacheType, cache_type_v: CacheType,
/**
 * The memory for checkpoints of recurrent and sliding-window state.
 */
state_cache_budget_mb: number | null, rope_freq_base: number, rope_freq_scale: number, lora_list: Array<Adapter>,
/**
 * Loads only what `tokenize`, `detokenize` and `getFormattedChat` need.
 */
vocab_only: boolean,
/**
 * Makes `classifyText` compare embeddings, on a model that could also generate.
 */
embedding: boolean, pooling_type: Pooling | null,
/**
 * Jinja source, or the name of one of llama.cpp's formats, to use instead of the model's own template.
 */
chat_template: string | null,
/**
 * The directories whose files an image part of a message may name. The default is none.
 */
image_directories: Array<string>, speculative: boolean | null,
/**
 * Whether drafts learn from earlier completions.
 */
ngram_learning: boolean | null, ngram_cache_mb: number | null, };

/**
 * Each size is in bytes. The first five sum to `total_bytes`.
 */
export type MemoryEstimate = { weight_bytes: number,
/**
 * The KV cache and recurrent state.
 */
context_bytes: number,
/**
 * The checkpoints of a recurrent or sliding-window model, once their budget is used.
 */
checkpoint_bytes: number,
/**
 * Compute buffers, logits and the vocabulary.
 */
working_bytes: number,
/**
 * The vision encoder, its buffers and a full image cache.
 */
projector_bytes: number, total_bytes: number,
/**
 * The part of `total_bytes` that is on GPUs.
 */
gpu_bytes: number,
/**
 * The system memory that is available now, if the operating system reports it.
 */
available_bytes: number | null, };

export type ModelDescription = { description: string, embedding_size: number, parameter_count: number, weight_bytes: number, is_recurrent: boolean, is_hybrid: boolean, metadata: Record<string, string>, system_info: string, kernels: string | null, devices: Array<string>, device_reason: string, };

export type ModelMetadata = { model: ModelDescription, thread_count: number,
/**
 * These two are zero for a model that does not generate.
 */
context_size: number, batch_size: number, };

/**
 * `name`, `description` and `strict` are ignored: a schema is always enforced.
 */
export type NamedSchema = { schema: JsonValue, };

export type OnLimit = "cut" | "close";

/**
 * The output since the previous delta.
 */
export type OutputDelta = {
/**
 * The raw text, including the markup of thinking and tool calls.
 */
text: string, parts: Delta, probabilities: Array<TokenProbabilities>,
/**
 * In an extraction, one for each token.
 */
token_scores: Array<TokenScore>, };

/**
 * The reduction from token embeddings to one embedding per text.
 */
export type Pooling = "mean" | "cls" | "last" | "rank";

export type ProjectorOptions = {
/**
 * The projector's GGUF file, often named `mmproj`.
 */
path: string,
/**
 * False keeps the encoder on the CPU when the model is on a GPU.
 */
use_gpu: boolean | null,
/**
 * Bounds on an image's resolution, in tokens, for the encoders that take several. Zero or less is the default.
 */
image_min_tokens: number | null, image_max_tokens: number | null, };

/**
 * The tracked requests.
 */
export type QueueStatus = { concurrency: number, active: Array<ActiveRequest>, waiting: Array<WaitingRange>, };

export type ReasoningFormat = "none" | "auto" | "deepseek";

export type RequestKind = "completion" | "scoring" | "embedding" | "rerank" | "bench" | "load_session" | "save_session" | "ngram_cache" | "set_concurrency" | "reset";

export type RequestStatus = "preprocessing" | "prefill" | "decode" | "preempted" | "saving" | "finished";

export type ResponseFormat = { "type": "text", } | { "type": "json_object", schema: JsonValue | null, } | { "type": "json_schema", json_schema: NamedSchema, };

/**
 * The defaults are llama.cpp's.
 */
export type SamplingOptions = {
/**
 * Zero or less is greedy.
 */
temperature: number, dynatemp_range: number, dynatemp_exponent: number,
/**
 * Zero or less keeps every token.
 */
top_k: number, top_p: number, min_p: number, typ_p: number,
/**
 * Zero or less disables it.
 */
top_n_sigma: number, xtc_probability: number, xtc_threshold: number,
/**
 * 1 or 2 replaces the filters from `top_k` to XTC.
 */
mirostat: number, mirostat_tau: number, mirostat_eta: number,
/**
 * The penalty window in tokens, including prompt tokens. -1 is the entire history.
 */
penalty_last_n: number, penalty_repeat: number, penalty_freq: number, penalty_present: number, dry_multiplier: number, dry_base: number, dry_allowed_length: number, dry_penalty_last_n: number, dry_sequence_breakers: Array<string>, logit_bias: Array<[number, Bias]>, ignore_eos: boolean,
/**
 * The classifier-free guidance scale. 1 disables guidance.
 */
cfg_scale: number,
/**
 * `None` or -1 selects a random seed.
 */
seed: number | null, };

export type ScoredText = { text: string,
/**
 * The log-probability of each token until it is evaluated. The default is 0.
 */
estimates: Array<number>,
/**
 * Affects only the order of evaluation.
 */
bias: number, };

/**
 * The result has, for each continuation of the reply, its token count and then each token's log-probability.
 */
export type ScoringRequest = { messages: Array<JsonValue>,
/**
 * The start of the reply, which the continuations follow.
 */
prefill_text: string, continuations: Array<ScoredText>,
/**
 * How many continuations to evaluate to their ends, by descending estimate. `None` is all.
 */
max_count: number | null,
/**
 * A continuation is not evaluated if its estimate is this far below the score of one that was.
 */
max_deficit: number | null, };

/**
 * An error serialized for a host, which converts it to its own exception type.
 */
export type SerializedError = { code: string, message: string, };

/**
 * Sessions to load before a completion and to save after it. The sizes count tokens from the start.
 */
export type StateFiles = { load_state_path: string | null, load_state_size: number | null, save_state_path: string | null, save_state_size: number | null, save_prompt_state_path: string | null, };

export type Submission = { command: Command,
/**
 * Whether the request appears in the queue's status.
 */
is_tracked: boolean, };

export type TemplateCapabilities = { lists_tools: boolean, renders_tool_calls: boolean, has_system_role: boolean, renders_parallel_calls: boolean, };

/**
 * What the model's templates support.
 */
export type TemplateSupport = { has_builtin_format: boolean, default_template: TemplateCapabilities | null, tool_template: TemplateCapabilities | null, };

/**
 * An output token, and the most probable tokens at its position.
 */
export type TokenProbabilities = { token: number, text: string, top: Array<TokenProbability>, };

export type TokenProbability = { token: number, text: string, probability: number, };

export type TokenScore = {
/**
 * The UTF-16 code units of the characters that start in the token.
 */
length: number, log_probability: number,
/**
 * That of the most probable token that the constraint forbade.
 */
forbidden_log_probability: number,
/**
 * Whether the token starts inside a string that is copied from the source.
 */
is_copied: boolean, };

export type TokenizeRequest = { text: string, media_paths: Array<string>, };

/**
 * llama.node's result of `tokenize`.
 */
export type TokenizedText = {
/**
 * -1 stands for an image's embedding.
 */
tokens: Array<number>, has_media: boolean, bitmap_hashes: Array<string>,
/**
 * With images, the index of the first token of each run of text and of each image chunk.
 */
chunk_pos: Array<number>, chunk_pos_media: Array<number>, };

export type ToolCall = { id: string, name: string,
/**
 * JSON text.
 */
arguments: string, };

/**
 * The condition that activates a lazy grammar.
 */
export type Trigger = {
/**
 * llama.cpp's numbers: 0 a token, 1 a word, 2 a pattern, 3 a pattern for the whole text.
 */
type: number, value: string,
/**
 * llama.node writes -1 here for the kinds that have no token.
 */
token: number | null, };

export type Usage = { prompt_tokens: number,
/**
 * The prompt tokens that came from the prefix cache. Zero until prefill has ended.
 */
cached_tokens: number,
/**
 * The prompt tokens that were evaluated for this request.
 */
prefill_tokens: number, generated_tokens: number, draft_tokens: number, accepted_draft_tokens: number,
/**
 * The forward passes that it sampled from.
 */
decode_passes: number, prefill_ms: number, decode_ms: number,
/**
 * Whether a context shift dropped tokens.
 */
is_truncated: boolean, };

/**
 * Waiting requests with consecutive ids, so that a snapshot of a long queue is small.
 */
export type WaitingRange = { first_id: number, count: number, kind: RequestKind, };

/** The options in each group of a `CompletionRequest`. */
export const OPTION_GROUPS = {
  chat: ["chat_template", "chat_template_kwargs", "jinja", "add_generation_prompt", "now", "schema_in_prompt", "tools", "tool_choice", "parallel_tool_calls", "enable_thinking", "reasoning_format", "force_pure_content", "thinking_budget_tokens", "thinking_budget_message", "thinking_start_tag", "thinking_end_tag", "thinking_forced_open"],
  constraint: ["grammar", "grammar_lazy", "grammar_triggers", "json_schema", "response_format", "regex", "lark", "ebnf", "start_rule", "choices", "extra_keys", "key_order", "mask_cache_size"],
  files: ["load_state_path", "load_state_size", "save_state_path", "save_state_size", "save_prompt_state_path"],
  sampling: ["temperature", "dynatemp_range", "dynatemp_exponent", "top_k", "top_p", "min_p", "typ_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta", "penalty_last_n", "penalty_repeat", "penalty_freq", "penalty_present", "dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers", "logit_bias", "ignore_eos", "cfg_scale", "seed"],
}
