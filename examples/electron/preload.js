// Exposes only the message port to the page, and no Electron API.
const { ipcRenderer } = require('electron')

ipcRenderer.on('model-port', ({ ports }) => window.postMessage('model-port', '*', ports))
