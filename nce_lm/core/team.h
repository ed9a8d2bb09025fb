// Threads for short rounds of work.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "common.h"

namespace NCE_ISA {

// Saturated gates make denormal numbers, with which an x86 is very slow.
struct WithoutDenormals {
#ifdef __SSE__
  WithoutDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~WithoutDenormals() { __builtin_ia32_ldmxcsr(before); }
  uint32_t before = __builtin_ia32_stmxcsr();
#endif
};

// Each thread takes its own job, whose data its cache has, and then any that nobody has begun. So a
// busy core delays little.
class Team {
 public:
  explicit Team(i64 size) : begun(size), failures(size) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    round = NONE, wake();
    for (std::thread& helper : helpers) helper.join();
  }

  // Calls the job with each number below the size, and returns when all have ended.
  void run(std::function<void(i64)> next_job) {
    while (len(helpers) + 1 < len(begun))
      helpers.emplace_back(&Team::serve, this, len(helpers) + 1);
    job = std::move(next_job), unfinished = len(begun), ++round;
    wake(), work(0, round);
    await([&] { return unfinished == 0; });
    for (std::exception_ptr& failure : failures)
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
  }

  pid_t process = getpid();

 private:
  void serve(i64 own) {
    for (i64 last = 0; last != NONE; last = work(own, round)) await([&] { return round != last; });
  }

  i64 work(i64 own, i64 current) {
    for (i64 turn = 0; turn < len(begun) && current != NONE; ++turn) {
      const i64 number = (own + turn) % len(begun);
      i64 before = current - 1;
      if (!begun[number].compare_exchange_strong(before, current)) continue;
      try {
        [[maybe_unused]] const WithoutDenormals meanwhile;
        job(number);
      } catch (...) {
        failures[number] = std::current_exception();
      }
      if (--unfinished == 0) wake();
    }
    return current;
  }

  // Waking up takes a tenth of a step, so a thread stays awake for as long as Python needs.
  template <class Condition> void await(Condition holds) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (!holds() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    if (holds()) return;
    std::unique_lock lock(mutex);
    changed.wait(lock, holds);
  }
  void wake() {
    const std::scoped_lock lock(mutex);
    changed.notify_all();
  }

  std::function<void(i64)> job;
  std::atomic<i64> round = 0, unfinished = 0;
  vector<std::atomic<i64>> begun;  // the latest round in which each job was
  vector<std::exception_ptr> failures;
  std::mutex mutex;
  std::condition_variable changed;
  vector<std::thread> helpers;
};

}  // namespace NCE_ISA
