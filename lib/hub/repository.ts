import { existsSync } from 'node:fs'
import { TramlineError } from '../errors'
import type { RepoCache, RepoFile, Snapshot } from './cache'
import { HubClient } from './client'
import { downloadBlob } from './download'
import { type StatusListener, withProgress } from './progress'

const isOffline = () => /^(1|true|yes|on)$/i.test(process.env.HF_HUB_OFFLINE ?? '')

/** One revision of a repository: the hub's main branch, or the cached one when the hub is unreachable. */
export class Repository {
  readonly revision: string
  readonly files: RepoFile[]

  private constructor(
    readonly cache: RepoCache,
    snapshot: Snapshot,
    /** The client, or the error that made the hub unreachable. */
    private readonly hub: HubClient | TramlineError,
  ) {
    this.revision = snapshot.revision
    this.files = snapshot.files
  }

  static async open(cache: RepoCache, signal: AbortSignal): Promise<Repository> {
    try {
      if (isOffline())
        throw new TramlineError('ERR_MODEL_DOWNLOAD', `${cache.repo} is not in the cache, and HF_HUB_OFFLINE is set; unset it once`)
      const client = new HubClient(cache.repo, signal)
      return new Repository(cache, await client.getMainSnapshot(), client)
    } catch (error) {
      signal.throwIfAborted()
      const cached = await cache.getMainSnapshot()
      if (!cached) throw error
      return new Repository(cache, cached, error as TramlineError)
    }
  }

  /** False when `files` is only the cached part. */
  get isCurrent(): boolean {
    return this.hub instanceof HubClient
  }

  /** The error for something that is not among the files. Offline it is the connection error, since the hub may have it. */
  createMissingError(what: string): TramlineError {
    return this.hub instanceof HubClient ? new TramlineError('ERR_MODEL_NOT_FOUND', `${this.cache.repo} has no ${what}`) : this.hub
  }

  hasFile(path: string): boolean {
    return this.files.some((file) => file.path === path)
  }

  getLocalPath(path: string): string {
    return this.cache.getSnapshotPath(this.revision, path)
  }

  /** Downloads those that are not cached. */
  async fetchFiles(paths: string[], onStatus?: StatusListener): Promise<void> {
    const { cache, revision, hub: client } = this
    const files = paths.filter((path) => !existsSync(this.getLocalPath(path))).map((path) => {
      const file = this.files.find((candidate) => candidate.path === path)
      if (!file) throw this.createMissingError(`file ${path}`)
      return file
    })
    if (files.length === 0) return
    if (!(client instanceof HubClient)) throw client
    const total_bytes = files.reduce((sum, { size }) => sum + size, 0)
    const label = `Downloading ${cache.repo}${files.length === 1 ? `/${files[0]!.path}` : ''} (${(total_bytes / 1e6).toFixed(1)} MB)`
    await withProgress(label, onStatus, async (report) => {
      let finishedBytes = 0
      for (const file of files) {
        function reportBytes(byteCount: number): void {
          const downloaded_bytes = finishedBytes + byteCount
          report({ phase: 'download', fraction: downloaded_bytes / (total_bytes || 1), file: file.path, downloaded_bytes, total_bytes })
        }
        const blobPath = cache.getBlobPath(revision, file)
        reportBytes(0)
        if (!existsSync(blobPath)) await downloadBlob({ client, revision, file, blobPath, onBytes: reportBytes })
        await cache.linkFile(revision, file)
        reportBytes(file.size)
        finishedBytes += file.size
      }
    })
  }
}
