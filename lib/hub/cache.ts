// A repository's directory in the cache that all the hub's clients share.
import { createHash, randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { link, mkdir, readdir, readFile, rename, rm, stat, symlink, writeFile } from 'node:fs/promises'
import { basename, dirname, join, relative, resolve, sep } from 'node:path'
import { getHFHubCachePath, getRepoFolderName } from '@huggingface/hub'

/** The suffix of incomplete downloads and conversions. */
export const PARTIAL_SUFFIX = '.partial'
const PARTIAL_MAX_AGE_MS = 7 * 24 * 60 * 60 * 1000

export interface RepoFile {
  path: string
  size: number
  /** The content hash: a SHA-256 for a large file, or git's id. Unknown offline. */
  blob?: string | undefined
}

export interface Snapshot {
  revision: string
  files: RepoFile[]
}

/** The local files that a reference resolved to. */
export interface Selection {
  /** More than one for a split model. */
  modelPaths: string[]
  /** It is missing on disk if no caller has requested it. */
  projectorPath?: string | undefined
}

/** Creates the directory, and deletes its stale partial files. */
export async function prepareDirectory(directory: string): Promise<void> {
  await mkdir(directory, { recursive: true })
  for (const name of (await readdir(directory)).filter((entry) => entry.endsWith(PARTIAL_SUFFIX))) {
    const { mtimeMs } = await stat(join(directory, name)).catch(() => ({ mtimeMs: Infinity }))
    if (Date.now() - mtimeMs > PARTIAL_MAX_AGE_MS) await rm(join(directory, name), { recursive: true, force: true })
  }
}

/** Safe with concurrent writers. */
async function writeFileAtomic(path: string, content: string): Promise<void> {
  await prepareDirectory(dirname(path))
  const partialPath = `${path}.${randomUUID()}${PARTIAL_SUFFIX}`
  try {
    await writeFile(partialPath, content, { flush: true })
    await rename(partialPath, path)
  } finally {
    await rm(partialPath, { force: true })
  }
}

const mapPaths = ({ modelPaths, projectorPath }: Selection, convert: (path: string) => string): Selection =>
  ({ modelPaths: modelPaths.map(convert), projectorPath: projectorPath && convert(projectorPath) })

export class RepoCache {
  readonly #directory: string

  constructor(readonly repo: string) {
    this.#directory = resolve(getHFHubCachePath(), getRepoFolderName({ name: repo, type: 'model' }))
  }

  getSnapshotPath(revision: string, path = ''): string {
    return join(this.#directory, 'snapshots', revision, path)
  }

  getConvertedPath(revision: string, quant: string, prefix = ''): string {
    return join(this.#directory, 'tramline', revision, `${prefix}${basename(this.repo)}-${quant}.gguf`)
  }

  getBlobPath(revision: string, { path, blob }: RepoFile): string {
    return join(this.#directory, 'blobs', blob ?? createHash('sha1').update(`${revision}/${path}`).digest('hex'))
  }

  /** Adds a file, whose blob exists, to a snapshot. */
  async linkFile(revision: string, file: RepoFile): Promise<void> {
    const [blobPath, linkPath] = [this.getBlobPath(revision, file), this.getSnapshotPath(revision, file.path)]
    await mkdir(dirname(linkPath), { recursive: true })
    // Windows reserves symbolic links for administrators.
    const linked = process.platform === 'win32' ? link(blobPath, linkPath) : symlink(relative(dirname(linkPath), blobPath), linkPath)
    await linked.catch((error: NodeJS.ErrnoException) => {
      if (error.code !== 'EEXIST') throw error
    })
  }

  /** What any client has fetched of the main branch. */
  async getMainSnapshot(): Promise<Snapshot | undefined> {
    const revision = (await this.#readText('refs/main'))?.trim()
    if (!revision || !existsSync(this.getSnapshotPath(revision))) return undefined
    const paths = await readdir(this.getSnapshotPath(revision), { recursive: true })
    const existingPaths = paths.filter((path) => existsSync(this.getSnapshotPath(revision, path)))
    const describeFile = async (path: string) => ({ path: path.replaceAll(sep, '/'), size: (await stat(this.getSnapshotPath(revision, path))).size })
    return { revision, files: await Promise.all(existingPaths.map(describeFile)) }
  }

  /** The selection that was stored under `key`. The older text format is used only if `isTrusted` accepts its first file. */
  async readSelection(key: string, isTrusted: (path: string) => boolean): Promise<Selection | undefined> {
    const [json, text] = await Promise.all(['json', 'txt'].map((extension) => this.#readText(`tramline/${key}.${extension}`)))
    const modelPaths = text?.split('\n')
    const selection = json ? (JSON.parse(json) as Selection) : modelPaths && isTrusted(modelPaths[0]!.replaceAll(sep, '/')) ? { modelPaths } : undefined
    return selection && mapPaths(selection, (path) => join(this.#directory, path))
  }

  async writeSelection(key: string, revision: string, selection: Selection): Promise<void> {
    await writeFileAtomic(join(this.#directory, 'refs/main'), revision)
    await writeFileAtomic(join(this.#directory, `tramline/${key}.json`), JSON.stringify(mapPaths(selection, (path) => relative(this.#directory, path))))
  }

  async #readText(path: string): Promise<string | undefined> {
    return existsSync(join(this.#directory, path)) ? readFile(join(this.#directory, path), 'utf8') : undefined
  }
}
