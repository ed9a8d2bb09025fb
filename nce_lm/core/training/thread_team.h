// A pool of threads for short rounds of work, such as the two halves of a training step.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "common.h"

namespace NCE_ISA {

// While it lives, this thread treats denormal floats as zero. An LSTM's saturated gates produce
// them, and x86 processors are very slow with them.
struct FlushDenormals {
#ifdef __SSE__
  static constexpr u32 FLUSH_TO_ZERO = 0x8000;
  static constexpr u32 DENORMALS_ARE_ZERO = 0x40;
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved_flags | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_flags); }
  u32 saved_flags = __builtin_ia32_stmxcsr();
#endif
};

// Tells the processor that this thread is spinning. It does not yield to the system, because a busy
// program on the same core would then keep that core for milliseconds.
inline void pause_briefly() {
#ifdef __SSE__
  __builtin_ia32_pause();
#endif
}

// Returns the number of the core that this thread is running on, or NONE if the system cannot say.
inline i64 current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return NONE;
#endif
}

// If this thread is running on that core, moves it to another of those that it is allowed.
inline void move_off_core([[maybe_unused]] i64 core) {
#ifdef __linux__
  cpu_set_t allowed;
  if (core == NONE || core != current_core() ||
      sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    return;
  }
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
#endif
}

// A *round* has one task for each thread, and the caller is thread 0. Each thread first tries the
// task of its own number, whose data its cache has from the last round. Then it takes any task that
// nobody has started, so a core that is busy with another program causes little delay.
class ThreadTeam {
 public:
  explicit ThreadTeam(i64 size) : size(size), claimed_in_round(size), failures(size) {}
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam() {
    current_round = STOP;
    wake_all();
    for (std::thread& worker : workers) {
      worker.join();
    }
  }

  // Calls `new_task(index)` once for each index below the size, and returns when all have ended. If
  // a call throws, so does this.
  void run(std::function<void(i64)> new_task) {
    while (len(workers) + 1 < size) {
      workers.emplace_back(&ThreadTeam::serve, this, len(workers) + 1);
    }
    task = std::move(new_task);
    num_unfinished = size;
    callers_core = current_core();
    ++current_round;
    wake_all();
    run_unclaimed_tasks(0, current_round);
    wait_until([&] { return num_unfinished == 0; });
    for (std::exception_ptr& failure : failures) {
      if (failure) {
        std::rethrow_exception(std::exchange(failure, nullptr));
      }
    }
  }

  // Whether this process is a fork of the one that made the team, and so lacks its threads.
  bool is_in_forked_process() const { return owner_process != getpid(); }

 private:
  static constexpr i64 STOP = -1;  // As `current_round`, it tells the workers to end.
  // Waking a sleeping thread takes a tenth of a training step. So a thread first spins, for about
  // as long as the threads of a step may differ in their times.
  static constexpr std::chrono::microseconds SPIN_TIME{300};

  // The main loop of a worker thread.
  void serve(i64 thread_index) {
    i64 round = 0;
    while (true) {
      wait_until([&] { return current_round != round; });
      round = current_round;
      if (round == STOP) {
        return;
      }
      // Beside a busy program, Linux puts a worker on the caller's core, where it adds nothing. A
      // share of the busy core is worth more.
      move_off_core(callers_core);
      run_unclaimed_tasks(thread_index, round);
    }
  }

  void run_unclaimed_tasks(i64 thread_index, i64 round) {
    for (i64 offset = 0; offset < size; ++offset) {
      const i64 index = (thread_index + offset) % size;
      // Only one thread can move a task on from the last round to this one. Reading first spares
      // many threads from taking turns to own the cache line.
      std::atomic<i64>& claim = claimed_in_round[index];
      i64 last_round = round - 1;
      if (claim != last_round || !claim.compare_exchange_strong(last_round, round)) {
        continue;
      }
      try {
        [[maybe_unused]] const FlushDenormals flush_denormals;
        task(index);
      } catch (...) {
        failures[index] = std::current_exception();
      }
      if (--num_unfinished == 0) {
        wake_all();
      }
    }
  }

  template <class Condition> void wait_until(Condition holds) {
    const auto spin_end = std::chrono::steady_clock::now() + SPIN_TIME;
    while (!holds() && std::chrono::steady_clock::now() < spin_end) {
      pause_briefly();
    }
    if (!holds()) {
      std::unique_lock lock(mutex);
      state_changed.wait(lock, holds);
    }
  }

  void wake_all() {
    const std::scoped_lock lock(mutex);
    state_changed.notify_all();
  }

  i64 size;
  pid_t owner_process = getpid();
  std::function<void(i64)> task;
  std::atomic<i64> current_round = 0;
  std::atomic<i64> num_unfinished = 0;
  std::atomic<i64> callers_core = NONE;
  vector<std::atomic<i64>> claimed_in_round;  // for each task, the latest round that started it
  vector<std::exception_ptr> failures;
  std::mutex mutex;
  std::condition_variable state_changed;
  vector<std::thread> workers;
};

}  // namespace NCE_ISA
