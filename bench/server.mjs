import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { createServer } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'

/** Starts llama-server on a free local port. `post` resolves to the response, and rejects on an HTTP error status. */
export async function startServer(program, flags) {
  const probe = createServer().listen(0, '127.0.0.1')
  await once(probe, 'listening')
  const { port } = probe.address()
  await once(probe.close(), 'close')
  const server = spawn(program, [...flags, '--host', '127.0.0.1', '--port', port].map(String), { stdio: 'ignore' })
  const killServer = () => server.kill()
  process.on('exit', killServer)
  const url = `http://127.0.0.1:${port}`
  while (!(await fetch(`${url}/health`).then((response) => response.ok, () => false))) {
    const exitStatus = server.exitCode ?? server.signalCode
    if (exitStatus !== null) throw new Error(`${program} exited with ${exitStatus} during startup`)
    await sleep(100)
  }
  async function post(path, body) {
    const response = await fetch(url + path, { method: 'POST', body: JSON.stringify(body) })
    if (!response.ok) throw new Error(await response.text())
    return response
  }
  return {
    pid: server.pid,
    url,
    post,
    postJson: async (path, body) => (await post(path, body)).json(),
    async stop() {
      process.off('exit', killServer)
      await Promise.all([once(server, 'exit'), killServer()])
    },
  }
}
