// `Floats`, a SIMD vector as wide as the instruction set's, and the functions that kernels need.
//
// Each kernel is written once over this type. Rows of floats are padded to whole cache lines, so a
// loop may always take whole vectors and needs no scalar tail.
#pragma once

#include <bit>
#include <new>

#include "common.h"

namespace NCE_ISA {

// CMake defines these two macros for each instruction set. There are 16 lanes in AVX-512, 8 in
// AVX2, and otherwise 4.
constexpr i64 LANES = NCE_LANES;  // floats in a vector
constexpr i64 NUM_REGISTERS = NCE_REGISTERS;
constexpr i64 CACHE_LINE_FLOATS = 16;  // It is a multiple of LANES on every processor.

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = i32 __attribute__((vector_size(4 * LANES)));
using Uints = u32 __attribute__((vector_size(4 * LANES)));
// This is a typedef because Clang would ignore the alignment in a `using`.
typedef float UnalignedFloats __attribute__((vector_size(4 * LANES), aligned(4)));

// Returns the size of a row of `count` floats with its padding.
constexpr i64 padded(i64 count) { return round_up(count, CACHE_LINE_FLOATS); }

// Adding this to a small float rounds it, and leaves that integer in the lowest bits of the sum.
constexpr float ROUNDING_OFFSET = 0x1.8p23F;

// A score so low that no softmax notices it. It fills the padding after real scores.
constexpr float NEGLIGIBLE_SCORE = -1e30F;

inline Floats broadcast(float number) { return number - Floats{}; }
inline Floats load(const float* from) { return *reinterpret_cast<const UnalignedFloats*>(from); }
inline void store(float* to, Floats value) { *reinterpret_cast<UnalignedFloats*>(to) = value; }
inline Floats to_floats(Ints numbers) { return __builtin_convertvector(numbers, Floats); }

// The larger and the smaller of two numbers in each lane. A NaN in `x` stays a NaN.
#if NCE_LANES == 8
// These are in assembly because, given a constant, GCC would compare and blend instead.
inline Floats maximum(Floats x, Floats other) {
  asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(other));
  return x;
}
inline Floats minimum(Floats x, Floats other) {
  asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(other));
  return x;
}
#else
inline Floats maximum(Floats x, Floats other) { return x < other ? other : x; }
inline Floats minimum(Floats x, Floats other) { return x > other ? other : x; }
#endif
inline Floats maximum(Floats x, float other) { return maximum(x, broadcast(other)); }
inline Floats minimum(Floats x, float other) { return minimum(x, broadcast(other)); }

// Returns `then` in the lanes where `test` is above zero, and `otherwise` in the others.
inline Floats if_positive(Floats test, Floats then, Floats otherwise = Floats{}) {
  return test > 0 ? then : otherwise;
}

// Swaps each lane with the one DISTANCE away, where DISTANCE is a power of two.
template <i64 DISTANCE, size_t... LANE>
Floats swap_lanes(Floats x, std::index_sequence<LANE...> /*all_lanes*/) {
  return __builtin_shufflevector(x, x, (LANE ^ DISTANCE)...);
}

// Combines all the lanes into one number, by folding the upper half onto the lower again and again.
template <i64 HALF = LANES / 2, class Combine> float reduce(Floats x, Combine combine) {
  if constexpr (HALF == 0) {
    return x[0];
  } else {
    const Floats swapped = swap_lanes<HALF>(x, std::make_index_sequence<LANES>{});
    return reduce<HALF / 2>(combine(x, swapped), combine);
  }
}
constexpr auto SUM = [](Floats a, Floats b) { return a + b; };
constexpr auto MAXIMUM = [](Floats a, Floats b) { return maximum(a, b); };
inline float reduce_sum(Floats x) { return reduce(x, SUM); }
inline float reduce_max(Floats x) { return reduce(x, MAXIMUM); }

// One round of `reduce` for two vectors at once. The lanes in which the bit HALF is clear get the
// results for `first`, and the other lanes get those for `second`.
template <i64 HALF, class Combine, size_t... LANE>
Floats fold_pair(Floats first, Floats second, Combine combine,
                 std::index_sequence<LANE...> /*all_lanes*/) {
  const Floats lower =
      __builtin_shufflevector(first, second, ((LANE & HALF) != 0 ? LANES + LANE - HALF : LANE)...);
  const Floats upper =
      __builtin_shufflevector(first, second, ((LANE & HALF) != 0 ? LANES + LANE : LANE + HALF)...);
  return combine(lower, upper);
}

// With a HALF of 1, lane i of the result is `reduce(make_vector(first + i), combine)`.
template <i64 HALF, class Make, class Combine>
[[gnu::always_inline]] inline Floats reduce_block(i64 first, Make make_vector, Combine combine) {
  if constexpr (HALF == LANES) {
    return make_vector(first);
  } else {
    return fold_pair<HALF>(reduce_block<2 * HALF>(first, make_vector, combine),
                           reduce_block<2 * HALF>(first + HALF, make_vector, combine), combine,
                           std::make_index_sequence<LANES>{});
  }
}

// Sets results[i] to `reduce(make_vector(i), combine)` for each i below `count`, and fills their
// padding. The vectors share their shuffles, so it is several times as fast as separate calls.
template <class Make, class Combine>
void reduce_each(i64 count, Make make_vector, Combine combine, float* results) {
  i64 first = 0;
  for (; first + LANES <= count; first += LANES) {
    store(results + first, reduce_block<1>(first, make_vector, combine));
  }
  if (first < count) {
    store(results + first, broadcast(reduce(make_vector(first), combine)));
    for (i64 i = first + 1; i < count; ++i) {
      results[i] = reduce(make_vector(i), combine);
    }
  }
}

template <i64 WIDTH> struct KnownWidth {
  constexpr operator i64() const { return WIDTH; }
};

// Calls `kernel(width)`. The widths of narrow models are passed as constants, so that the compiler
// unrolls the loops over their rows, which would otherwise cost as much as the arithmetic.
template <class Kernel> void with_known_width(i64 width, Kernel kernel) {
  if (width == CACHE_LINE_FLOATS) {
    kernel(KnownWidth<CACHE_LINE_FLOATS>{});
  } else if (width == 2 * CACHE_LINE_FLOATS) {
    kernel(KnownWidth<2 * CACHE_LINE_FLOATS>{});
  } else {
    kernel(width);
  }
}

// Evaluates a polynomial by Horner's rule. The coefficients start with that of the highest power.
template <class... Rest> Floats polynomial(Floats x, float leading, Rest... coefficients) {
  Floats result = broadcast(leading);
  ((result = result * x + coefficients), ...);
  return result;
}

constexpr i32 MANTISSA_BITS = 23;  // of a float

constexpr float LOG2_E = 1.44269504F;

// Returns 2^x, as 2^n · 2^f for an integer n and |f| <= ½. The result is clamped to 2^±60, so that
// a product of two results is neither infinite nor denormal.
inline Floats exp2(Floats x) {
  constexpr float MAX_EXPONENT = 60;
  constexpr float EXPONENT_BIAS = 127;
  constexpr float OFFSET = ROUNDING_OFFSET + EXPONENT_BIAS;
  const Floats exponent = minimum(maximum(x, -MAX_EXPONENT), MAX_EXPONENT);
  const Floats rounded = exponent + OFFSET;  // Its lowest bits are the exponent field of 2^n.
  const Floats fraction = exponent - (rounded - OFFSET);
  const Floats two_to_fraction = polynomial(fraction, 0.00133852642F, 0.00966646966F, 0.0555037363F,
                                            0.240223478F, 0.693147182F, 1.0F);
  return two_to_fraction * std::bit_cast<Floats>(std::bit_cast<Uints>(rounded) << MANTISSA_BITS);
}

// Returns e^x, clamped to about e^±41.
inline Floats exp(Floats x) { return exp2(x * LOG2_E); }

// Returns ln x for a positive x, as n · ln 2 + ln m, where x = 2^n · m and √½ <= m < √2.
inline Floats log(Floats x) {
  constexpr float SQRT_HALF = 0.707106781F;
  constexpr float LN_2 = 0.693147181F;
  const Uints bits = std::bit_cast<Uints>(x);
  const Ints exponent = std::bit_cast<Ints>(bits - std::bit_cast<u32>(SQRT_HALF)) >> MANTISSA_BITS;
  const Floats mantissa =
      std::bit_cast<Floats>(bits - (std::bit_cast<Uints>(exponent) << MANTISSA_BITS));
  const Floats log_mantissa =
      polynomial(mantissa - 1, 0.0853331305F, -0.142692582F, 0.149774013F, -0.165779929F,
                 0.199559334F, -0.250013522F, 0.333341933F, -0.499999964F, 0.999999974F, 0.0F);
  return to_floats(exponent) * LN_2 + log_mantissa + x * 0;  // The last term passes a NaN on.
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
inline Floats tanh(Floats x) { return 2 / (1 + exp(-2 * x)) - 1; }

// The functions below work on rows of `count` floats. They round that up to whole vectors, so every
// row must be padded.

inline void fill(float* to, i64 count, float value = 0) {
  for (i64 i = 0; i < count; i += LANES) {
    store(to + i, broadcast(value));
  }
}

inline void copy(float* to, const float* from, i64 count) {
  for (i64 i = 0; i < count; i += LANES) {
    store(to + i, load(from + i));
  }
}

// to += from · factor
inline void add(float* to, const float* from, i64 count, float factor = 1) {
  for (i64 i = 0; i < count; i += LANES) {
    store(to + i, load(to + i) + load(from + i) * factor);
  }
}

// row *= factor
inline void rescale(float* row, i64 count, float factor) {
  for (i64 i = 0; i < count; i += LANES) {
    store(row + i, load(row + i) * factor);
  }
}

inline void apply_relu(float* row, i64 count) {
  for (i64 i = 0; i < count; i += LANES) {
    store(row + i, maximum(load(row + i), 0));
  }
}

// Returns each lane's part of the dot product.
inline Floats dot_by_lane(const float* left, const float* right, i64 count) {
  Floats sums{};
  for (i64 i = 0; i < count; i += LANES) {
    sums += load(left + i) * load(right + i);
  }
  return sums;
}
inline float dot(const float* left, const float* right, i64 count) {
  return reduce_sum(dot_by_lane(left, right, count));
}

// The functions below work on rows of scores, whose padding must hold NEGLIGIBLE_SCORE.

// Returns the highest score of each lane.
inline Floats max_score_by_lane(const float* scores, i64 count) {
  Floats maxima = load(scores);
  for (i64 i = LANES; i < count; i += LANES) {
    maxima = maximum(maxima, load(scores + i));
  }
  return maxima;
}
inline float max_score(const float* scores, i64 count) {
  return reduce_max(max_score_by_lane(scores, count));
}

// Returns Σ exp(score - shift) for each lane.
inline Floats sum_exp_by_lane(const float* scores, i64 count, float shift) {
  Floats sums{};
  for (i64 i = 0; i < count; i += LANES) {
    sums += exp(load(scores + i) - shift);
  }
  return sums;
}
inline float sum_exp(const float* scores, i64 count, float shift) {
  return reduce_sum(sum_exp_by_lane(scores, count, shift));
}

inline void prefetch_row(const float* row, i64 count) {
  for (i64 i = 0; i < count; i += CACHE_LINE_FLOATS) {
    prefetch(row + i);
  }
}

template <class T> struct CacheLineAllocator {
  using value_type = T;
  static constexpr std::align_val_t ALIGNMENT{CACHE_LINE_BYTES};
  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), ALIGNMENT)); }
  void deallocate(T* memory, size_t /*count*/) { operator delete(memory, ALIGNMENT); }
  bool operator==(const CacheLineAllocator&) const = default;
};

// Floats that start on a cache line.
using AlignedFloats = vector<float, CacheLineAllocator<float>>;

}  // namespace NCE_ISA
