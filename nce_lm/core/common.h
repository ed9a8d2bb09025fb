// What every kernel uses: arrays, checks, and hints to the processor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

// Each instruction set has a namespace of its own, so that several builds can be loaded at once.
namespace NCE_ISA {

using i64 = int64_t;
using i32 = int32_t;
using u64 = uint64_t;
using u8 = uint8_t;
using std::max;
using std::min;
using std::vector;
template <class T> using In = std::span<const T>;
template <class T> using Out = std::span<T>;

constexpr i64 NONE = -1;                    // in place of a word, an n-gram or a context
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15;  // multiplying by it mixes a number's bits upwards

// A row of a table, as one term of a weighted sum.
struct WeightedRow {
  i32 row;
  float weight;
};

// Python sees a ValueError.
inline void require(bool holds, const char* otherwise = "its arrays do not fit each other") {
  if (!holds) throw std::invalid_argument(otherwise);
}

template <class Items> i64 len(const Items& items) { return static_cast<i64>(items.size()); }

template <class T> void require_within(In<T> numbers, i64 low, i64 end) {
  bool holds = true;
  for (const T number : numbers) holds &= (low <= number) & (number < end);
  require(holds, "an id is out of range");
}

// Throws if Python has a signal to handle. A loop that can take a second calls it now and then.
void check_signals();

inline u64 eight_bytes(const void* address) {
  u64 number = 0;
  std::memcpy(&number, address, sizeof number);
  return number;
}

inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // or GCC takes a caller that does nothing else to be idle, and drops it
}

}  // namespace NCE_ISA
