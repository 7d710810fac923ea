// Registers Node, or a compatible runtime, as the host.
import { fileURLToPath } from 'node:url'
import { shutDownEngines } from '../engine-client'
import { setHost } from '../host'
import { cancelJobs } from '../job'
import { chooseBuild } from './builds'

setHost({
  getBuild: chooseBuild,
  fileUrlToPath: fileURLToPath,
  encodeBase64: (bytes) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString('base64'),
  fetchModel: async (reference, options) => (await import('../hub/index.js')).fetchModel(reference, options),
})

// Process exit waits for libuv's workers, where a job or a forward pass may take long.
process.on('exit', () => {
  cancelJobs()
  if (shutDownEngines()) chooseBuild().addon.waitForNativeCalls()
})
