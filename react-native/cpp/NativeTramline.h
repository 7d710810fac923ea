#pragma once

#include <TramlineSpecJSI.h>

namespace facebook::react {

// The Turbo Module. Android's autolinking expects it in this namespace.
class NativeTramline : public NativeTramlineCxxSpec<NativeTramline> {
  public:
    explicit NativeTramline(std::shared_ptr<CallInvoker> invoker) : NativeTramlineCxxSpec(std::move(invoker)) {}

    jsi::Object getBinding(jsi::Runtime & runtime);
};

}  // namespace facebook::react
