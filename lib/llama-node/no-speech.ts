import { createMediaError } from './options'

/** llama.node's speech methods. The query returns false, the release is a no-op, and the others throw. */
export class UnsupportedSpeechMethods {
  isVocoderEnabled(): boolean {
    return false
  }

  releaseVocoder(): void {}

  initVocoder(_options?: unknown): never {
    throw createMediaError('initVocoder')
  }

  getFormattedAudioCompletion(_speaker?: unknown, _text?: unknown): never {
    throw createMediaError('getFormattedAudioCompletion')
  }

  getAudioCompletionGuideTokens(_text?: unknown): never {
    throw createMediaError('getAudioCompletionGuideTokens')
  }

  async decodeAudioTokens(_tokens?: unknown): Promise<never> {
    throw createMediaError('decodeAudioTokens')
  }
}
