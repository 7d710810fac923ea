// The subset of React Native that the package uses. Metro substitutes this file for `react-native`.
const timers = new Map()
let nextTimerId = 1

Object.assign(globalThis, {
  nativeModuleProxy: { NativeTramline: { getBinding: () => globalThis.binding } },
  performance: { now: Date.now },
  URL: class {},
  queueMicrotask: (task) => void Promise.resolve().then(task),
  setInterval(task, intervalMs) {
    timers.set(nextTimerId, { task, intervalMs, deadline: Date.now() + intervalMs })
    return nextTimerId++
  },
  clearInterval: (id) => timers.delete(id),
  runTimers() {
    for (const timer of timers.values()) {
      if (timer.deadline > Date.now()) continue
      timer.deadline = Date.now() + timer.intervalMs
      timer.task()
    }
  },
})

// These are React Native's own, and need the globals above.
globalThis.AbortController = require('react-native/src/private/webapis/dom/abort-api/AbortController').AbortController
exports.TurboModuleRegistry = require('react-native/Libraries/TurboModule/TurboModuleRegistry')
