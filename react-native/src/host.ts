// Registers React Native as the host.
import { TramlineError } from '../../lib/errors'
import { setHost } from '../../lib/host'
import type { Addon, NativeContext, NativeGrammar, NativeJob } from '../../lib/native'
import { callSync, type Handle, callAsync } from './binding'

const LIBRARY = undefined

function throwUnsupported(feature: string, remedy = 'it is in the Node package only'): never {
  throw new TramlineError('ERR_UNSUPPORTED', `${feature} is not supported in React Native: ${remedy}`)
}

const rejectCustomDecoding = (): never => throwUnsupported('a decoding loop of your own')

class Grammar implements NativeGrammar {
  readonly matcher = rejectCustomDecoding

  constructor(readonly handle: Handle) {}

  accepts(text: string): boolean {
    return callSync(this.handle, 'accepts', text) === 'true'
  }

  acceptsPrefix(text: string): boolean {
    return callSync(this.handle, 'acceptsPrefix', text) === 'true'
  }
}

const toContext = (handle: Handle): NativeContext => ({
  submit: (id, submission, grammar) => void callSync(handle, 'submit', submission, id, (grammar as Grammar | undefined)?.handle),
  recordRefusedCompletion: (id) => void callSync(handle, 'recordRefusedCompletion', '', id),
  cancel: (id) => void callSync(handle, 'cancel', '', id),
  cancelRunningCompletions: () => JSON.parse(callSync(handle, 'cancelRunningCompletions')) as number[],
  cancelComputations: () => void callSync(handle, 'cancelComputations'),
  shutDown: () => void callSync(handle, 'shutDown'),
  step: async () => (await callAsync(handle, 'step')) === 'true',
  takeEvents: () => callSync(handle, 'takeEvents'),
  getStatus: () => callSync(handle, 'getStatus'),
  release: async () => void (await callAsync(handle, 'release')),
  getMetadata: () => callSync(handle, 'getMetadata'),
  getTemplateSupport: () => callSync(handle, 'getTemplateSupport'),
  formatChat: (request) => callSync(handle, 'formatChat', request),
  getVocabulary: rejectCustomDecoding,
  tokenize: async (text) => JSON.parse(await callAsync(handle, 'tokenize', text)) as number[],
  tokenizeWithImages: (request) => callAsync(handle, 'tokenizeWithImages', request),
  detokenize: (tokens) => callAsync(handle, 'detokenize', JSON.stringify(tokens)),
})

function createLoadJob(options: string): NativeJob<NativeContext> {
  const handle = callSync<Handle>(LIBRARY, 'load', options)
  return {
    run: async () => toContext(await callAsync<Handle>(handle, 'run')),
    progress: () => Number(callSync(handle, 'progress')),
    cancel: () => void callSync(handle, 'cancel'),
  }
}

const addon: Addon = {
  load: createLoadJob,
  compileGrammar: async (options) => new Grammar(await callAsync<Handle>(LIBRARY, 'compileGrammar', options)),
  estimateMemory: (request) => callAsync(LIBRARY, 'estimateMemory', request),
  getDevices: () => callAsync(LIBRARY, 'getDevices'),
  readFileMetadata: (path) => callAsync(LIBRARY, 'readFileMetadata', path),
  takeLog: (keep) => callSync(LIBRARY, 'takeLog', '', Number(keep)),
  getLlamaVersion: () => callSync(LIBRARY, 'getLlamaVersion'),
  vocabularyFromFile: rejectCustomDecoding,
  vocabularyFromList: rejectCustomDecoding,
  computeMasks: rejectCustomDecoding,
  createSampler: rejectCustomDecoding,
}

setHost({
  getBuild: () => ({ addon, name: 'react-native' }),
  fileUrlToPath: (url) => decodeURIComponent(url.replace(/^file:(\/\/(localhost)?)?/, '')),
  encodeBase64: (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join('')),
  fetchModel: async () => throwUnsupported('a model from the hub', 'download its GGUF file in the app, and give the path'),
})
