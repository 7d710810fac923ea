// Runs a bundle as React Native would: one JavaScript thread with a queue of tasks, and the binding.
//
//   hermes-host bundle.js [argument]
#include <hermes/hermes.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <fstream>
#include <iostream>
#include <mutex>
#include <sstream>

#include "Binding.h"

namespace jsi = facebook::jsi;

struct TaskQueue {
    std::mutex                 mutex;
    std::condition_variable    notEmpty;
    std::deque<tramline::Task> tasks;

    void postTask(tramline::Task task) {
        const std::lock_guard guard(mutex);
        tasks.push_back(std::move(task));
        notEmpty.notify_one();
    }

    // Times out after 1 ms, so that timers run.
    std::deque<tramline::Task> takeTasks() {
        std::unique_lock guard(mutex);
        notEmpty.wait_for(guard, std::chrono::milliseconds(1), [&] { return !tasks.empty(); });
        return std::exchange(tasks, {});
    }
};

int main(int argc, char ** argv) try {
    const auto queue   = std::make_shared<TaskQueue>();
    const auto runtime = facebook::hermes::makeHermesRuntime(hermes::vm::RuntimeConfig::Builder().withMicrotaskQueue(true).build());
    auto &     js      = *runtime;
    js.global().setProperty(js, "binding", tramline::makeBinding(js, [queue](tramline::Task task) { queue->postTask(std::move(task)); }));
    js.global().setProperty(js, "argument", argc > 2 ? argv[2] : "");

    std::stringstream source;
    source << std::ifstream(argv[1]).rdbuf();
    js.evaluateJavaScript(std::make_shared<jsi::StringBuffer>(source.str()), argv[1]);
    while (js.drainMicrotasks(), js.global().getProperty(js, "exitCode").isUndefined()) {
        for (const auto & task : queue->takeTasks()) {
            task(js);
        }
        js.global().getPropertyAsFunction(js, "runTimers").call(js);
    }
    return js.global().getProperty(js, "exitCode").asNumber();
} catch (const std::exception & error) {
    std::cerr << error.what() << '\n';
    return 1;
}
