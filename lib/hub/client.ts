// The hub's HTTP API. Its client library lists the files, but can neither resume a download nor report its progress.
import { existsSync, readFileSync } from 'node:fs'
import { homedir } from 'node:os'
import { join } from 'node:path'
import { HUB_URL, HubApiError, listFiles, modelInfo } from '@huggingface/hub'
import { TramlineError } from '../errors'
import type { RepoFile, Snapshot } from './cache'
import { createFetch, describeNetworkError, retryTransient, TransientError } from './http'

/** These become parts of paths in the cache. */
const isHash = (text: string | undefined) => /^[0-9a-f]{40,64}$/.test(text ?? '')
const isRelativePath = (path: string) => path.split('/').every((part) => part !== '..' && !/[\\:]/.test(part))

/** The variable, or else the file that `hf auth login` writes. */
function readAccessToken(): string | undefined {
  const { HF_TOKEN, HF_TOKEN_PATH, HF_HOME, XDG_CACHE_HOME } = process.env
  const path = HF_TOKEN_PATH || join(HF_HOME || join(XDG_CACHE_HOME || join(homedir(), '.cache'), 'huggingface'), 'token')
  return HF_TOKEN?.trim() || (existsSync(path) && readFileSync(path, 'utf8').trim()) || undefined
}

export class HubClient {
  readonly #repo: string
  readonly #connection: { hubUrl: string; accessToken: string | undefined; fetch: typeof fetch }

  constructor(repo: string, readonly signal: AbortSignal) {
    this.#repo = repo
    this.#connection = { hubUrl: (process.env.HF_ENDPOINT || HUB_URL).replace(/\/+$/, ''), accessToken: readAccessToken(), fetch: createFetch(signal) }
  }

  async getMainSnapshot(): Promise<Snapshot> {
    try {
      return await retryTransient(() => this.#listMainSnapshot(), this.signal)
    } catch (error) {
      throw this.toDownloadError(error)
    }
  }

  /** Yields pieces of a file with their offsets, from `start` if the server supports ranges and otherwise from 0. */
  async *readFile(revision: string, path: string, start: number): AsyncGenerator<[offset: number, bytes: Uint8Array]> {
    const { hubUrl, accessToken, fetch } = this.#connection
    const url = [hubUrl, this.#repo, 'resolve', revision, ...path.split('/').map(encodeURIComponent)].join('/')
    const response = await fetch(url, { headers: { ...(accessToken && { authorization: `Bearer ${accessToken}` }), ...(start > 0 && { range: `bytes=${start}-` }) } })
    if (!response.ok) {
      await response.body?.cancel()
      throw this.toDownloadError(new HubApiError(url, response.status, undefined, `HTTP status ${response.status} for ${path}`))
    }
    let offset = response.status === 206 ? start : 0
    try {
      for await (const bytes of response.body as AsyncIterable<Uint8Array>) {
        yield [offset, bytes]
        offset += bytes.length
      }
    } catch (error) {
      throw new TransientError(describeNetworkError(error))
    }
  }

  toDownloadError(error: unknown): TramlineError {
    const [code, advice] =
      error instanceof HubApiError && [401, 403, 404].includes(error.statusCode)
        ? ['ERR_MODEL_NOT_FOUND', 'Check its name. If it is private or gated, get access on its page, then set HF_TOKEN or run `hf auth login`']
        : ['ERR_MODEL_DOWNLOAD', 'Check the connection and HTTPS_PROXY, then try again: a download resumes where it stopped']
    const message = `${this.#repo} could not be fetched from ${this.#connection.hubUrl} (${describeNetworkError(error)}). ${advice}`
    return new TramlineError(code, message, { cause: error })
  }

  async #listMainSnapshot(): Promise<Snapshot> {
    const { sha: revision } = await modelInfo({ ...this.#connection, name: this.#repo, revision: 'main', additionalFields: ['sha'] })
    if (!isHash(revision)) throw new Error('the response has no commit hash')
    const files: RepoFile[] = []
    for await (const { type, path, size, oid, lfs } of listFiles({ ...this.#connection, repo: this.#repo, revision, recursive: true })) {
      // A gated repository masks the SHA-256 with asterisks.
      if (type === 'file' && isRelativePath(path)) files.push({ path, size, blob: [lfs?.oid, oid].find(isHash) })
    }
    return { revision, files }
  }
}
