// A vector of floats as wide as the instruction set's, and the functions that kernels need of it.
#pragma once

#include <bit>
#include <new>

#include "common.h"

namespace NCE_ISA {

constexpr i64 LANES = NCE_LANES;
constexpr i64 REGISTERS = NCE_REGISTERS;
constexpr i64 LINE = 16;  // floats in a cache line. Rows are padded to that on every processor

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = i32 __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
// Clang would ignore the alignment in a `using`.
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));

constexpr i64 padded(i64 count, i64 unit = LINE) { return (count + unit - 1) / unit * unit; }

inline Floats splat(float number) { return number - Floats{}; }
inline Floats load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
inline void store(float* to, Floats value) { *reinterpret_cast<Unaligned*>(to) = value; }
// A NaN stays one. With a constant, GCC would compare and blend where one instruction does.
#if NCE_LANES == 8
inline Floats at_least(Floats x, Floats low) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(low));
  return x;
}
inline Floats at_most(Floats x, Floats high) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(high));
  return x;
}
#else
inline Floats at_least(Floats x, Floats low) { return x < low ? low : x; }
inline Floats at_most(Floats x, Floats high) { return x > high ? high : x; }
#endif
inline Floats at_least(Floats x, float low) { return at_least(x, splat(low)); }
inline Floats if_positive(Floats x, Floats then, Floats otherwise = Floats{}) {
  return x > 0 ? then : otherwise;
}

// Folds the upper half of the lanes onto the lower, until one is left.
template <i64 HALF = LANES / 2, class Combine> float across(Floats x, Combine combine) {
  if constexpr (HALF == 0) {
    return x[0];
  } else {
    const Floats swapped = [&]<size_t... LANE>(std::index_sequence<LANE...>) {
      return __builtin_shufflevector(x, x, (LANE ^ HALF)...);
    }(std::make_index_sequence<LANES>{});
    return across<HALF / 2>(combine(x, swapped), combine);
  }
}
inline float sum(Floats x) {
  return across(x, [](Floats a, Floats b) { return a + b; });
}
inline float highest(Floats x) {
  return across(x, [](Floats a, Floats b) { return at_least(a, b); });
}

template <class... Rest> Floats polynomial(Floats x, float highest_power, Rest... rest) {
  Floats result = splat(highest_power);
  ((result = result * x + rest), ...);
  return result;
}

// Of x kept within about ±41, so that a product of two results is neither infinite nor denormal.
inline Floats exp(Floats x) {
  constexpr float ROUNDING = 0x1.8p23F + 127;  // adding it leaves a power of two's bits lowest
  const Floats power = at_most(at_least(x * 1.44269504F, -60), splat(60));
  const Floats rounded = power + ROUNDING;
  return polynomial(power - (rounded - ROUNDING), 0.00133852642F, 0.00966646966F, 0.0555037363F,
                    0.240223478F, 0.693147182F, 1.0F) *
         std::bit_cast<Floats>(std::bit_cast<Bits>(rounded) << 23);
}

// Of a positive x.
inline Floats log(Floats x) {
  const Bits bits = std::bit_cast<Bits>(x);
  const Ints power = std::bit_cast<Ints>(bits - std::bit_cast<uint32_t>(0.707106781F)) >> 23;
  const Floats rest = std::bit_cast<Floats>(bits - (std::bit_cast<Bits>(power) << 23)) - 1;
  const Floats near_one =
      polynomial(rest, 0.0853331305F, -0.142692582F, 0.149774013F, -0.165779929F, 0.199559334F,
                 -0.250013522F, 0.333341933F, -0.499999964F, 0.999999974F, 0.0F);
  return __builtin_convertvector(power, Floats) * 0.693147181F + near_one + x * 0;  // keeps a NaN
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
inline Floats tanh(Floats x) { return 2 / (1 + exp(-2 * x)) - 1; }

// These take whole vectors, so both sides must be padded.
inline void fill(float* to, i64 count, float value = 0) {
  for (i64 at = 0; at < count; at += LANES) store(to + at, splat(value));
}
inline void copy(float* to, const float* from, i64 count) {
  for (i64 at = 0; at < count; at += LANES) store(to + at, load(from + at));
}
inline void add(float* to, const float* from, i64 count, float factor = 1) {
  for (i64 at = 0; at < count; at += LANES)
    store(to + at, load(to + at) + load(from + at) * factor);
}
inline float dot(const float* left, const float* right, i64 count) {
  Floats sums{};
  for (i64 at = 0; at < count; at += LANES) sums += load(left + at) * load(right + at);
  return sum(sums);
}
inline void prefetch_row(const float* row, i64 count) {
  for (i64 at = 0; at < count; at += LINE) prefetch(row + at);
}

template <class T> struct OnCacheLine {
  using value_type = T;
  static constexpr std::align_val_t ALIGNMENT{4 * LINE};
  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), ALIGNMENT)); }
  void deallocate(T* memory, size_t /*count*/) { operator delete(memory, ALIGNMENT); }
  bool operator==(const OnCacheLine&) const = default;
};
using Buffer = vector<float, OnCacheLine<float>>;

}  // namespace NCE_ISA
