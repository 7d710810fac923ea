#include "NativeTramline.h"

#include "Binding.h"

namespace facebook::react {

jsi::Object NativeTramline::getBinding(jsi::Runtime & runtime) {
#ifdef TRAMLINE_MISSING_ABI
    throw jsi::JSError(runtime, "no binary for ABI " TRAMLINE_MISSING_ABI "; the supported ABIs are arm64-v8a and x86_64");
#else
    return tramline::makeBinding(runtime, [invoker = jsInvoker_](tramline::Task task) { invoker->invokeAsync(std::move(task)); });
#endif
}

}  // namespace facebook::react
