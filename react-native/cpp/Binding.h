#pragma once

#include <jsi/jsi.h>

#include <functional>

namespace tramline {

using Task = std::function<void(facebook::jsi::Runtime &)>;

// Schedules a task on the JavaScript thread. Thread-safe. Drops the task if the runtime has been destroyed.
using PostTask = std::function<void(Task)>;

// The object that `src/binding.ts` describes.
facebook::jsi::Object makeBinding(facebook::jsi::Runtime & runtime, PostTask postTask);

}  // namespace tramline
