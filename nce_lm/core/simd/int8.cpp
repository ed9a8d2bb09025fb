// A `LinearLayer` in int8, for scoring.
//
// Each row of the input and each column of the weights is scaled to small integers, which are
// called *codes* and are packed four to a 32-bit *cell*. Their products are summed exactly, in
// int32, and then scaled back. The instructions are in assembly, so that one AVX-512 build serves
// processors with and without VNNI.
//
// A quantised input row is its cells and then its scale. The weights are stored in *panels* of
// PANEL_WIDTH columns. Each has its rows of cells, then a row of each column's scale, and then a
// row of the values from which each column's sum starts.
#include <cmath>
#if NCE_LANES == 16
#include <cpuid.h>
#endif

#include "simd/tiles.h"

namespace NCE_ISA {

#if NCE_LANES > 4 || defined(__ARM_FEATURE_DOTPROD)
namespace {

constexpr i64 BYTES_PER_CELL = 4;
constexpr i64 EXTRA_PANEL_ROWS = 2;  // the scales and the initial sums

constexpr float MAX_INPUT_CODE = 127;
// It is only 64, so that AVX2's sums of two products fit in 16 bits.
constexpr float MAX_WEIGHT_CODE = 64;
// x86 multiplies unsigned by signed bytes, so there this is added to every input code. The initial
// sums take its effect away again.
constexpr i32 INPUT_ZERO_POINT = LANES > 4 ? 128 : 0;
constexpr float MIN_MAGNITUDE = 1e-20F;  // It keeps the scale of an all-zero row finite.

// With fewer inputs, int8 would save no time. With more, the sums could overflow.
constexpr i64 MIN_INT8_INPUTS = 32;
constexpr i64 MAX_INT8_INPUTS = 1 << 16;

bool has_vnni() {
#if NCE_LANES == 16
  // Not every compiler's runtime has what `__builtin_cpu_supports` needs.
  u32 eax = 0;
  u32 ebx = 0;
  u32 ecx = 0;
  u32 edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (ecx & bit_AVX512VNNI) != 0;
#else
  return false;
#endif
}

// The arithmetic for tiles.h. Until `finish`, the sums are int32s in a vector typed as floats.
template <bool HAS_VNNI> struct Int8 {
  static Floats initial_sums(const Product& product, i64 /*row*/, i64 column) {
    return load(product.right[product.depth + 1] + column);
  }

  // Each lane gains the dot product of the left cell's four bytes with its own four bytes.
  static Floats multiply_add(Floats sums, float left, Floats right) {
#ifdef __ARM_FEATURE_DOTPROD
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(broadcast_cell(left)), "w"(right));
#else
    if constexpr (HAS_VNNI) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(broadcast_cell(left)), "v"(right));
    } else {
      // Sum the products in pairs to int16, and then sum those pairs by multiplying them by ones.
      Uints pair_sums;
      asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+v"(sums), "=&v"(pair_sums)
          : "v"(broadcast_cell(left)), "vm"(right), "vm"(Uints{} + 0x10001));
    }
#endif
    return sums;
  }

  static Floats finish(const Product& product, Floats sums, i64 row, i64 column) {
    const float input_scale = product.left[row][product.depth];
    const Floats scales = input_scale * load(product.right[product.depth] + column);
    const Floats addend = Fp32::initial_sums(product, row, column);
    return addend + scales * to_floats(std::bit_cast<Ints>(sums));
  }
};

// Moves the lowest byte of each lane to the first LANES bytes of the vector.
Floats pack_low_bytes(Floats lanes) {
#if NCE_LANES == 16
  asm("vpmovdb %0, %x0" : "+v"(lanes));
#elif NCE_LANES == 4
  asm("xtn %0.4h, %0.4s; xtn %0.8b, %0.8h" : "+w"(lanes));
#else
  asm("vpshufb %1, %0, %0; vpermd %0, %2, %0"
      : "+v"(lanes)
      : "v"(Uints{} + 0x0C080400), "v"(Uints{0, 4}));
#endif
  return lanes;
}

// Returns the largest absolute value in a row, or NaN if the row has one.
float max_magnitude(const float* row, i64 count) {
  // The bits are compared as integers, which puts a NaN above every number.
  const auto keep_larger = [](Floats value, Floats magnitude) {
    const Ints value_bits = std::bit_cast<Ints>(value) & INT32_MAX;
    const Ints magnitude_bits = std::bit_cast<Ints>(magnitude);
    return std::bit_cast<Floats>(value_bits > magnitude_bits ? value_bits : magnitude_bits);
  };
  Floats magnitudes = broadcast(MIN_MAGNITUDE);
  for (i64 i = 0; i < count; i += LANES) {
    magnitudes = keep_larger(load(row + i), magnitudes);
  }
  return reduce(magnitudes, keep_larger);
}

// Quantises `inputs`, which is [num_rows, num_columns], into this thread's workspace.
View quantise_inputs(View inputs, i64 num_rows, i64 num_columns) {
  const i64 num_cells = ceil_div(num_columns, BYTES_PER_CELL);
  const View quantised = cell_workspace(LEFT_OPERAND, num_rows, num_cells + CACHE_LINE_FLOATS);
  for (i64 row = 0; row < num_rows; ++row) {
    const float magnitude = max_magnitude(inputs[row], num_columns);
    const float factor = MAX_INPUT_CODE / magnitude;
    for (i64 i = 0; i < num_columns; i += LANES) {
      const Floats rounded = load(inputs[row] + i) * factor + (ROUNDING_OFFSET + INPUT_ZERO_POINT);
      const Floats codes = pack_low_bytes(rounded);
      std::memcpy(quantised[row] + i / BYTES_PER_CELL, &codes, LANES);
    }
    quantised[row][num_cells] = magnitude * (1 / MAX_INPUT_CODE);
  }
  return quantised;
}

}  // namespace

void LinearLayer::quantise() {
  if (num_inputs < MIN_INT8_INPUTS || num_inputs > MAX_INT8_INPUTS) {
    return;
  }
  const i64 num_cells = ceil_div(num_inputs, BYTES_PER_CELL);
  const i64 panel_rows = num_cells + EXTRA_PANEL_ROWS;
  int8_panels = Matrix(panel_rows * ceil_div(num_outputs, PANEL_WIDTH), PANEL_WIDTH);
  for (i64 output = 0; output < num_outputs; ++output) {
    float magnitude = MIN_MAGNITUDE;
    for (i64 input = 0; input < num_inputs; ++input) {
      const float value = weight(input, output);
      magnitude = max(magnitude, std::abs(value)) + 0 * value;  // The last term passes a NaN on.
    }

    const View column = int8_panels.from(output / PANEL_WIDTH * panel_rows, output % PANEL_WIDTH);
    const float factor = MAX_WEIGHT_CODE / magnitude;
    i32 sum_of_codes = 0;
    for (i64 input = 0; input < num_inputs; ++input) {
      const auto code =
          int8_t(std::bit_cast<i32>(weight(input, output) * factor + ROUNDING_OFFSET));
      auto* cell = reinterpret_cast<int8_t*>(column[input / BYTES_PER_CELL]);
      cell[input % BYTES_PER_CELL] = code;
      sum_of_codes += code;
    }
    *column[num_cells] = magnitude / MAX_WEIGHT_CODE;
    *column[num_cells + 1] = std::bit_cast<float>(-INPUT_ZERO_POINT * sum_of_codes);
  }
}

void LinearLayer::apply_in_int8(View y, View addend, View x, i64 num_rows) const {
  static const bool use_vnni = has_vnni();
  const i64 num_cells = ceil_div(num_inputs, BYTES_PER_CELL);
  const i64 panel_rows = num_cells + EXTRA_PANEL_ROWS;
  const View quantised = quantise_inputs(x, num_rows, num_inputs);
  for (i64 first = 0; first < num_outputs; first += PANEL_WIDTH) {
    const Product product{.out = y.from(0, first),
                          .addend = addend.from(0, first),
                          .left = quantised,
                          .right = int8_panels.from(first / PANEL_WIDTH * panel_rows),
                          .depth = num_cells,
                          .width = min(PANEL_WIDTH, num_outputs - first)};
    if (use_vnni) {
      // Only the AVX-512 build gets here, and only it may contain the instruction.
      compute_product<Int8<LANES == 16>>(product, num_rows);
    } else {
      compute_product<Int8<false>>(product, num_rows);
    }
  }
}

#else  // This instruction set has no fast int8, so layers stay in fp32.

void LinearLayer::quantise() {}
void LinearLayer::apply_in_int8(View, View, View, i64) const {}

#endif

}  // namespace NCE_ISA
