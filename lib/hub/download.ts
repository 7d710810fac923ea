// Downloads one file to the cache, resuming from the partial file of an earlier attempt or process.
import { createHash } from 'node:crypto'
import { constants, createReadStream, existsSync } from 'node:fs'
import { open, rename, rm } from 'node:fs/promises'
import { dirname } from 'node:path'
import { pipeline } from 'node:stream/promises'
import { PARTIAL_SUFFIX, prepareDirectory, type RepoFile } from './cache'
import type { HubClient } from './client'
import { retryTransient, TransientError } from './http'

const SHA256_LENGTH = 64

export interface Download {
  client: HubClient
  revision: string
  file: RepoFile
  blobPath: string
  /** Gets the number of the file's bytes that are on disk. */
  onBytes(byteCount: number): void
}

/** Writes the rest of the partial file, and returns whether it is valid and whether it had bytes before. */
async function completePartialFile({ client, revision, file: { path, size, blob }, blobPath, onBytes }: Download) {
  // Concurrent processes write the same bytes at the same offsets, so they need no lock.
  const handle = await open(blobPath + PARTIAL_SUFFIX, constants.O_RDWR | constants.O_CREAT)
  try {
    let { size: byteCount } = await handle.stat()
    const isResumed = byteCount > 0
    async function writeRemainder(): Promise<void> {
      for await (const [offset, bytes] of client.readFile(revision, path, byteCount)) {
        byteCount = offset + bytes.length
        if (byteCount > size || existsSync(blobPath)) return
        for (let count = 0; count < bytes.length; ) count += (await handle.write(bytes, count, bytes.length - count, offset + count)).bytesWritten
        onBytes(byteCount)
      }
      if (byteCount < size) throw new TransientError(`${path} ended after ${byteCount} of ${size} bytes`)
    }
    if (byteCount < size) await retryTransient(writeRemainder, client.signal, () => byteCount)
    await handle.sync()
    if (byteCount !== size || blob?.length !== SHA256_LENGTH) return { isValid: byteCount === size, isResumed }
    const hash = createHash('sha256')
    await pipeline(createReadStream('', { fd: handle.fd, start: 0, autoClose: false, highWaterMark: 1 << 20 }), hash)
    return { isValid: hash.digest('hex') === blob, isResumed }
  } finally {
    await handle.close()
  }
}

/** `blobPath` appears atomically, once its size and hash are verified. */
export async function downloadBlob(download: Download): Promise<void> {
  const { client, file, blobPath } = download
  await prepareDirectory(dirname(blobPath))
  const { isValid, isResumed } = await completePartialFile(download).catch((error: unknown) => {
    throw error instanceof TransientError ? client.toDownloadError(error) : error
  })
  if (!isValid) await rm(blobPath + PARTIAL_SUFFIX, { force: true })
  // Another process may have finished first.
  else await rename(blobPath + PARTIAL_SUFFIX, blobPath).catch((error: unknown) => existsSync(blobPath) || Promise.reject(error))
  if (existsSync(blobPath)) return
  // A power failure can leave a partial file with blocks that were never written.
  if (isResumed) return downloadBlob(download)
  throw client.toDownloadError(new Error(`${file.path} has the wrong size or hash`))
}
