import assert from 'node:assert/strict'
import { execFile } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { test } from 'node:test'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'
import { generateText } from 'ai'
import { estimateMemory } from 'tramline'
import { tramline } from 'tramline/ai-sdk'
import { getModelPath, loadTestModel, ROOT, runScript, useSharedModel } from './support/model.mjs'

const VISION_MODEL = 'hf:HuggingFaceTB/SmolVLM-256M-Instruct'
/** One tile and the overview, instead of 13. */
const LOW_RESOLUTION = { model: VISION_MODEL, image_max_tokens: 64 }
const IMAGE_TOKEN_COUNT = 128
const FIXTURES = new URL('fixtures/', import.meta.url)
/** A progressive JPEG of "Maple Market, TOTAL 42.75" that is stored on its side, and black text "Harbor Cafe, TOTAL 18.20" on transparent black. */
const [JPEG_URL, PNG_URL] = ['rotated-receipt.jpg', 'transparent-receipt.png'].map((name) => new URL(name, FIXTURES))
const JPEG_BYTES = readFileSync(JPEG_URL)
const JPEG_DATA_URL = `data:image/jpeg;base64,${JPEG_BYTES.toString('base64')}`

const shared = useSharedModel({ ...LOW_RESOLUTION, n_parallel: 2, image_directories: [FIXTURES] })
const QUESTION = 'What is the total?'
const TOTAL_REQUEST = { regex: ' [0-9]+\\.[0-9]{2}', temperature: 0 }
const createMessages = (imagePart, text = QUESTION) => [{ role: 'user', content: [imagePart, { type: 'text', text }] }]
const createUrlPart = (url) => ({ type: 'image_url', image_url: { url } })

test('an image is read once, however it is given', async () => {
  const { llm } = shared
  const first = await llm.completion({ ...TOTAL_REQUEST, messages: createMessages(createUrlPart(JPEG_DATA_URL)) })
  assert.equal(first.text, ' 42.75')
  const formatted = llm.getFormattedChat(createMessages(createUrlPart(JPEG_DATA_URL)))
  assert.ok(formatted.prompt.includes('User:<__media__>What'), formatted.prompt)
  assert.deepEqual([formatted.has_media, formatted.media_paths], [true, [JPEG_DATA_URL]])
  const requests = [
    { messages: createMessages({ type: 'image', image: JPEG_BYTES }) },
    { messages: createMessages(createUrlPart(JPEG_URL.href)) },
    { messages: [{ role: 'user', content: QUESTION }], media_paths: fileURLToPath(JPEG_URL) },
    { prompt: formatted.prompt, media_paths: [Uint8Array.from(JPEG_BYTES).buffer] },
    { prompt: formatted.prompt, chat_parser: formatted.chat_parser, media_paths: formatted.media_paths },
  ]
  for (const request of requests) {
    const { text, tokens_cached } = await llm.completion({ ...TOTAL_REQUEST, ...request })
    assert.deepEqual([text, tokens_cached], [first.text, first.tokens_evaluated - 1])
  }
  const second = await llm.completion({ messages: createMessages({ type: 'image', image: JPEG_BYTES }, 'What is the name of the shop?'), temperature: 0, n_predict: 8 })
  assert.ok(second.text.includes('Maple Market') && second.tokens_cached > IMAGE_TOKEN_COUNT, second.text)
})

test("the AI SDK's image parts work", async () => {
  for (const image of [JPEG_BYTES, JPEG_BYTES.toString('base64'), JPEG_DATA_URL]) {
    const messages = createMessages({ type: 'image', image })
    assert.equal((await generateText({ model: tramline(shared.llm), messages, providerOptions: { tramline: TOTAL_REQUEST } })).text, ' 42.75')
  }
})

test('extractObject reads each image', async () => {
  const json_schema = { type: 'object', properties: { shop: { type: 'string' }, total: { type: 'number' } }, required: ['shop', 'total'] }
  const results = await Promise.all([JPEG_BYTES, PNG_URL].map((image) => shared.llm.extractObject({ images: [image], json_schema })))
  assert.deepEqual(results.map(({ object }) => object), [{ shop: 'Maple Market', total: 42.75 }, { shop: 'Harbor Cafe', total: 18.2 }])
  assert.deepEqual(Object.keys(results[0].fields['/shop']), ['confidence', 'overruled'])
})

test('extractObject keeps the values of nullable keys, and closes each string', async () => {
  const properties = { orderNumber: { type: ['integer', 'null'] }, customer: { type: ['string', 'null'] }, to_city: { type: 'string', description: 'The city that it goes to' } }
  const { object } = await shared.llm.extractObject({ images: [new URL('order.png', FIXTURES)], json_schema: { type: 'object', properties, required: ['customer', 'to_city'] } })
  assert.deepEqual(object, { orderNumber: 4127, customer: 'Harbor Cycles', to_city: 'Bristol' })
})

test('a refused image gets a coded error, and an abort during encoding ends the request', async () => {
  const complete = (image, signal) => shared.llm.completion({ messages: createMessages({ type: 'image', image }), signal })
  const cases = [
    [JPEG_BYTES.subarray(0, -100), 'ERR_IMAGE_INVALID'],
    [new Uint8Array(33 << 20), 'ERR_IMAGE_TOO_LARGE'],
    [import.meta.url, 'ERR_IMAGE_NOT_ALLOWED'],
    [new URL('https://example.test/a.png'), 'ERR_IMAGE_NOT_ALLOWED'],
    [7, 'ERR_INVALID_OPTION'],
  ]
  for (const [image, code] of cases) await assert.rejects(complete(image), { code })
  assert.throws(() => shared.llm.getFormattedChat(createMessages(createUrlPart(import.meta.url))), { code: 'ERR_IMAGE_NOT_ALLOWED' })
  const { finish_reason, tokens_predicted } = await complete(Buffer.concat([JPEG_BYTES, Buffer.from('uncached')]), AbortSignal.timeout(20))
  assert.deepEqual([finish_reason, tokens_predicted], ['abort', 0])
})

test("llama.node's multimodal calls work, without awaiting initMultimodal", async (t) => {
  const llm = await loadTestModel(t, { model: VISION_MODEL, mmproj: false })
  const path = (await getModelPath(VISION_MODEL)).replace(/SmolVLM-256M-Instruct-q8_0/, 'mmproj-$&')
  await assert.rejects(llm.initMultimodal({ path: 'missing.gguf' }), { code: 'ERR_MODEL_NOT_FOUND' })
  await assert.rejects(llm.initMultimodal({ path, use_gpus: false }), { code: 'ERR_INVALID_OPTION', message: /use_gpus/ })
  assert.equal(llm.isMultimodalEnabled(), false)
  const initialized = llm.initMultimodal({ path, use_gpu: false, image_max_tokens: 64 })
  assert.deepEqual(llm.getMultimodalSupport(), { vision: true, audio: false })
  const { tokens, has_media, bitmap_hashes, chunk_pos, chunk_pos_media } = await llm.tokenize('See <__media__> here', { media_paths: [JPEG_URL] })
  assert.deepEqual([await initialized, has_media, bitmap_hashes.length, chunk_pos.length], [true, true, 1, 5])
  assert.deepEqual([tokens.filter((token) => token === -1).length, tokens.indexOf(-1)], [IMAGE_TOKEN_COUNT, chunk_pos_media[0]])
  void llm.releaseMultimodal()
  assert.equal(llm.isMultimodalEnabled(), false)
  await assert.rejects(llm.completion({ prompt: 'a', media_paths: [JPEG_URL] }), { code: 'ERR_UNSUPPORTED' })
})

test('tramline run reads --image', async () => {
  const args = ['run', '-m', VISION_MODEL, '--image', fileURLToPath(PNG_URL), '--image-max-tokens', '64', '--regex', TOTAL_REQUEST.regex, QUESTION]
  const running = promisify(execFile)(process.execPath, ['dist/cli/main.js', ...args], { cwd: ROOT })
  running.child.stdin.end()
  assert.equal((await running).stdout, ' 18.20\n')
})

test('the process can exit while an image is encoded', async () => {
  const source = `const llm = await tramline.loadModel({ model: '${VISION_MODEL}' })
    llm.completion({ prompt: 'a', media_paths: '${PNG_URL}' })
    setTimeout(() => process.exit(0), 1500)`
  assert.deepEqual(await runScript(source), { stdout: '', stderr: '' })
})

test('the memory estimate includes the projector', async () => {
  const [withProjector, withoutProjector] = [await estimateMemory(LOW_RESOLUTION), await estimateMemory({ model: VISION_MODEL, mmproj: false })]
  assert.ok(withProjector.projector_bytes > 100e6 && withProjector.total_bytes === withoutProjector.total_bytes + withProjector.projector_bytes)
})
