// Preloaded into a forked Node, it stands in for Electron's `parentPort`, with one port that leads to the parent.
const { EventEmitter } = require('node:events')

const port = Object.assign(new EventEmitter(), {
  postMessage: (message) => process.send(message),
  start: () => process.on('message', (data) => port.emit('message', { data })),
})
process.parentPort = new EventEmitter()
setImmediate(() => process.parentPort.emit('message', { data: null, ports: [port] }))
