const { join } = require('node:path')
const { app, BrowserWindow, dialog, MessageChannelMain, utilityProcess } = require('electron')

app.whenReady().then(() => {
  const model = utilityProcess.fork(join(__dirname, 'model.js'), [], { serviceName: 'Model' })
  const reportCrash = (/** @type {number} */ code) => dialog.showErrorBox('The model stopped', `Its process exited with code ${code}. Start the app again.`)
  model.on('exit', reportCrash)
  app.on('before-quit', () => model.off('exit', reportCrash))

  const window = new BrowserWindow({ width: 940, height: 640, webPreferences: { preload: join(__dirname, 'preload.js') } })
  // A reload gets a new channel, and the old one closes.
  window.webContents.on('did-finish-load', () => {
    const { port1, port2 } = new MessageChannelMain()
    model.postMessage(null, [port1])
    window.webContents.postMessage('model-port', null, [port2])
  })
  window.loadFile('index.html')
})

app.on('window-all-closed', () => app.quit())
