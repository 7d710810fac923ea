// Forwards calls from JSI to the Rust core. Worker threads hold no JavaScript values, so an app reload is safe at any time.
#include "Binding.h"

#include <pthread.h>

#include <cstring>
#include <memory>
#include <string>

#include "TramlineCore.h"

namespace tramline {
namespace {

namespace jsi = facebook::jsi;

// The stack size of libuv's workers. Schema and template processing is recursive, and the iOS default is only 512 KiB.
constexpr size_t STACK_BYTES = 8 << 20;

// A Rust value. The garbage collector frees it, once no worker is using it.
struct NativeHandle : jsi::NativeState {
    explicit NativeHandle(rust::Box<Value> boxed) : value(std::move(boxed)) {}

    rust::Box<Value> value;
};

std::shared_ptr<NativeHandle> fromJs(jsi::Runtime & runtime, const jsi::Value & jsValue) {
    if (jsValue.isUndefined()) {
        return std::make_shared<NativeHandle>(library());
    }
    const auto object = jsValue.asObject(runtime);
    if (!object.hasNativeState<NativeHandle>(runtime)) {
        throw jsi::JSError(runtime, "the object is not a Tramline native handle");
    }
    return object.getNativeState<NativeHandle>(runtime);
}

struct CallResult {
    // Null after an error.
    std::shared_ptr<NativeHandle> handle;
    std::string                   error;

    jsi::Value toJs(jsi::Runtime & runtime) const {
        if (!handle) {
            return jsi::Value(runtime, jsi::JSError(runtime, error).value());
        }
        if (handle->value->is_text()) {
            const rust::Str text = handle->value->text();
            return jsi::String::createFromUtf8(runtime, reinterpret_cast<const uint8_t *>(text.data()), text.size());
        }
        jsi::Object object(runtime);
        object.setNativeState(runtime, handle);
        return object;
    }
};

struct Call {
    static constexpr size_t ARGUMENT_COUNT = 5;

    Call(jsi::Runtime & runtime, const jsi::Value * arguments) :
        target(fromJs(runtime, arguments[0])),
        method(arguments[1].asString(runtime).utf8(runtime)),
        text(arguments[2].asString(runtime).utf8(runtime)),
        number(static_cast<uint32_t>(arguments[3].asNumber())),
        other(fromJs(runtime, arguments[4])) {}

    CallResult run() const {
        try {
            return { std::make_shared<NativeHandle>(target->value->call(method, text, number, *other->value)), "" };
        } catch (const std::exception & error) {
            return { nullptr, error.what() };
        }
    }

    std::shared_ptr<NativeHandle> target;
    std::string                   method;
    std::string                   text;
    uint32_t                      number;
    std::shared_ptr<NativeHandle> other;
};

// One thread per call: creating it costs far less than an engine step, and an idle app has no worker threads.
void spawnWorker(jsi::Runtime & runtime, std::function<void()> work) {
    using Work = decltype(work);
    auto           owned = std::make_unique<Work>(std::move(work));
    pthread_t      thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    const auto threadMain = [](void * argument) -> void * {
        (*std::unique_ptr<Work>(static_cast<Work *>(argument)))();
        return nullptr;
    };
    const int error = pthread_create(&thread, &attributes, threadMain, owned.get());
    pthread_attr_destroy(&attributes);
    if (error) {
        throw jsi::JSError(runtime, std::string("pthread_create failed: ") + std::strerror(error));
    }
    owned.release();
}

template <typename Body> void defineMethod(jsi::Runtime & runtime, jsi::Object & object, const char * name, size_t expectedCount, Body body) {
    const auto hostFunction = [expectedCount, body](jsi::Runtime & caller, const jsi::Value &, const jsi::Value * arguments, size_t actualCount) {
        if (actualCount != expectedCount) {
            throw jsi::JSError(caller, "the app's JavaScript and native code have different versions; rebuild the app");
        }
        return body(caller, arguments);
    };
    object.setProperty(runtime, name, jsi::Function::createFromHostFunction(runtime, jsi::PropNameID::forAscii(runtime, name), expectedCount, hostFunction));
}

}  // namespace

jsi::Object makeBinding(jsi::Runtime & runtime, PostTask postTask) {
    jsi::Object binding(runtime);

    defineMethod(runtime, binding, "call", Call::ARGUMENT_COUNT, [](jsi::Runtime & caller, const jsi::Value * arguments) {
        const CallResult result = Call(caller, arguments).run();
        if (!result.handle) {
            throw jsi::JSError(caller, result.error);
        }
        return result.toJs(caller);
    });

    defineMethod(runtime, binding, "start", Call::ARGUMENT_COUNT + 1, [postTask](jsi::Runtime & caller, const jsi::Value * arguments) {
        spawnWorker(caller, [postTask, call = Call(caller, arguments), callId = arguments[Call::ARGUMENT_COUNT].asNumber()] {
            postTask([callId, result = call.run()](jsi::Runtime & receiver) {
                receiver.global().getPropertyAsFunction(receiver, "__tramlineSettle").call(receiver, callId, bool(result.handle), result.toJs(receiver));
            });
        });
        return jsi::Value::undefined();
    });

    return binding;
}

}  // namespace tramline
