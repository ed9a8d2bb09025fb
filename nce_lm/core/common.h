// What every kernel uses: short names for types, checks of arguments, and small helpers.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

// The core is compiled once for each instruction set, and CMake defines NCE_ISA as that set's name.
// Each build has a namespace of its own, so that several can be loaded at once.
namespace NCE_ISA {

using i64 = int64_t;
using i32 = int32_t;
using u64 = uint64_t;
using u32 = uint32_t;
using u16 = uint16_t;
using u8 = uint8_t;
using std::max;
using std::min;
using std::vector;

// Flat arrays that the caller owns, usually numpy's. A kernel only reads an `In`, and may read and
// write an `Out`. Shapes in comments, such as [rows, columns], are row-major.
template <class T> using In = std::span<const T>;
template <class T> using Out = std::span<T>;

// It stands for a missing word, n-gram, context or index.
constexpr i64 NONE = -1;

// 2⁶⁴ over the golden ratio. Multiplying by it mixes all of a number's bits into the highest ones.
constexpr u64 HASH_MULTIPLIER = 0x9E3779B97F4A7C15;

// Knuth's multiplier for a linear congruential generator with 64 bits of state.
constexpr u64 LCG_MULTIPLIER = 6364136223846793005;

// A row of a table, as one term of a weighted sum.
struct WeightedRow {
  i32 row;
  float weight;
};

// Returns a container's size as a signed number.
template <class Items> i64 len(const Items& items) { return static_cast<i64>(items.size()); }

constexpr i64 ceil_div(i64 count, i64 unit) { return (count + unit - 1) / unit; }
constexpr i64 round_up(i64 count, i64 unit) { return ceil_div(count, unit) * unit; }

// Returns all ones if the condition holds, and otherwise zero. `value & mask_if(condition)` selects
// without a branch, for conditions that the processor could not predict.
constexpr i64 mask_if(bool condition) { return -i64(condition); }

// Calls `is_wanted(i)` for each i below `count`, writes those that are to `indices`, and returns
// their number. It is for tests that the processor could not predict, and does not branch on them.
//
// The results are first gathered as bits, so that no store's address has to wait for a test.
template <class Test> i64 select_indices(i64 count, Test is_wanted, i32* indices) {
  constexpr i64 BLOCK_SIZE = 64;
  i64 num_selected = 0;
  for (i64 first = 0; first < count; first += BLOCK_SIZE) {
    const i64 size = min(count - first, BLOCK_SIZE);
    u64 bits = 0;
    for (i64 i = 0; i < size; ++i) {
      bits |= u64{is_wanted(first + i)} << i;
    }
    // Each pass takes the lowest bit, and then clears it.
    for (; bits != 0; bits &= bits - 1) {
      indices[num_selected++] = i32(first + std::countr_zero(bits));
    }
  }
  return num_selected;
}

// Throws unless the condition holds. Python sees a ValueError with the message.
inline void require(bool condition, const char* message = "its arrays do not fit each other") {
  if (!condition) {
    throw std::invalid_argument(message);
  }
}

// Throws unless low <= number < end for every number.
template <class T> void require_within(In<T> numbers, i64 low, i64 end) {
  bool all_within = true;
  for (const T number : numbers) {
    all_within &= (low <= number) & (number < end);
  }
  require(all_within, "an id is out of range");
}

// Throws if Python has a signal to handle, such as Ctrl-C. A loop that can take a second calls it
// now and then. It is defined in bindings.cpp.
void check_signals();

// Reads eight bytes from an address that need not be aligned.
inline u64 load_u64(const void* address) {
  u64 number = 0;
  std::memcpy(&number, address, sizeof number);
  return number;
}

constexpr i64 CACHE_LINE_BYTES = 64;

// Starts to load an address into the processor's cache, without waiting for it.
inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  // Without this, GCC takes a function that only prefetches to do nothing, and drops calls to it.
  asm volatile("");
}

}  // namespace NCE_ISA
