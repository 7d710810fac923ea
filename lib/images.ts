// Converts the forms in which callers give images to the paths and data URLs that Rust reads.
import { TramlineError } from './errors'
import { host } from './host'
import { isTypedArray } from './json'
import { toPath } from './paths'
import type { ChatMessage, ImageInput, MessagePart } from './types'

/** As in `src/image/source.rs`. Checked here too, because base64 of a far larger array would exceed the limit of a string. */
const MAX_IMAGE_BYTES = 32 << 20

/** A value of another type is left for Rust to refuse. */
export function toImageUrl(image: ImageInput): string {
  if (!isTypedArray(image, 'Uint8Array') && !isTypedArray(image, 'ArrayBuffer')) {
    return image instanceof URL && image.protocol !== 'file:' ? image.href : toPath(image as string | URL)
  }
  const bytes = ArrayBuffer.isView(image) ? image : new Uint8Array(image as ArrayBuffer)
  if (bytes.length > MAX_IMAGE_BYTES)
    throw new TramlineError('ERR_IMAGE_TOO_LARGE', `the image has ${bytes.length} bytes, and the limit is ${MAX_IMAGE_BYTES}; resize or compress it`)
  return `data:;base64,${host.encodeBase64(bytes)}`
}

/** For `media_paths`, which may be one image. */
export const toImageUrls = (images: ImageInput | readonly ImageInput[] | undefined): string[] => [images || []].flat().map(toImageUrl)

function normalizePart(part: MessagePart): MessagePart {
  if (part?.type !== 'image' && part?.type !== 'image_url') return part
  const image = part.image ?? (part.image_url as { url?: ImageInput } | undefined)?.url ?? part.image_url
  return { type: 'image_url', image_url: { url: toImageUrl(image as ImageInput) } }
}

export function normalizeImageParts(messages: readonly ChatMessage[] | undefined): readonly ChatMessage[] | undefined {
  if (!Array.isArray(messages)) return messages
  return messages.map((message: ChatMessage) => (Array.isArray(message?.content) ? { ...message, content: message.content.map(normalizePart) } : message))
}
