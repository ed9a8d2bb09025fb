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

constexpr i64 PANEL_WIDTH = LinearLayer::PANEL_WIDTH;

constexpr float MAX_CODE = 127;
// x86 multiplies unsigned by signed bytes, so there this is added to every input code. The initial
// sums take its effect away again.
constexpr i32 INPUT_ZERO_POINT = LANES > 4 ? 128 : 0;
constexpr float MIN_MAGNITUDE = 1e-20F;  // It keeps the scale of an all-zero row finite.

// With fewer inputs, int8 would save no time. With more, the sums could overflow.
constexpr i64 MIN_INT8_INPUTS = 32;
constexpr i64 MAX_INT8_INPUTS = 1 << 16;

// Whether one instruction adds four products of bytes to each lane: VNNI's, or Arm's.
bool has_dot_product() {
#if NCE_LANES == 16
  // Not every compiler's runtime has what `__builtin_cpu_supports` needs.
  u32 eax = 0;
  u32 ebx = 0;
  u32 ecx = 0;
  u32 edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  return (ecx & bit_AVX512VNNI) != 0;
#else
  return LANES == 4;
#endif
}

// What the two kinds of arithmetic for tiles.h share. Until `finish`, the sums are int32s in a
// vector typed as floats.
struct Int8 {
  static Floats initial_sums(const Product& product, i64 /*row*/, i64 column) {
    return load(product.right[product.depth] + PANEL_WIDTH + column);
  }

  static Floats finish(const Product& product, Floats sums, i64 row, i64 column) {
    const float input_scale = *product.left.from(row, product.depth).data;
    const Floats scales = input_scale * load(product.right[product.depth] + column);
    const Floats addend = Fp32::initial_sums(product, row, column);
    return addend + scales * to_floats(std::bit_cast<Ints>(sums));
  }
};

// For a processor that `has_dot_product`.
struct DotProductInt8 : Int8 {
  // Each lane gains the dot product of the left cell's four bytes with its own four bytes.
  static Floats multiply_add(Floats sums, const float* left, const float* right) {
#ifdef __ARM_FEATURE_DOTPROD
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(broadcast_cell(*left)), "w"(load(right)));
#elif NCE_LANES == 16
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(broadcast_cell(*left)), "v"(load(right)));
#endif
    return sums;
  }
};

// For any other x86 processor. It multiplies bytes and sums pairs of them to int16, and widening
// those to int32 costs as much again. So it first adds up those of several cells, which are one
// step along the depth. `find_weight_factor` ensures that this cannot overflow.
struct GroupedInt8 : Int8 {
  static constexpr i64 CELLS_PER_STEP = 4;

  static Floats multiply_add(Floats sums, const float* left, const float* right) {
#if NCE_LANES > 4
    using Shorts = u16 __attribute__((vector_size(4 * LANES)));
    Shorts group_sums{};
    for (i64 cell = 0; cell < CELLS_PER_STEP; ++cell) {
      const auto* weights = reinterpret_cast<const UnalignedFloats*>(right + cell * PANEL_WIDTH);
      Shorts pair_sums;
      asm("vpmaddubsw %2, %1, %0"
          : "=v"(pair_sums)
          : "v"(broadcast_cell(left[cell])), "m"(*weights));
      group_sums += pair_sums;
      // This keeps the additions in order. Otherwise the compiler runs out of registers.
      asm("" : "+v"(group_sums));
    }
    // Multiplying by ones widens them.
    asm("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sums), "+&v"(group_sums)
        : "v"(Shorts{} + 1));
#endif
    return sums;
  }
};

// Returns the cells of a row of that many inputs. They are padded to whole steps.
i64 count_cells(i64 num_inputs) {
  return round_up(ceil_div(num_inputs, BYTES_PER_CELL), GroupedInt8::CELLS_PER_STEP);
}

// Returns the largest factor by which one output's weights can be scaled to codes, or NaN if one
// is.
//
// In `GroupedInt8`, an int16 sums the same half of each cell of a step, and an input's code is up
// to 255. So the positive codes of those eight weights must add up to at most 128, and so must the
// negative ones. Rounding can add a half to each.
float find_weight_factor(In<float> weights, bool is_grouped) {
  constexpr float MAX_GROUP_SUM = 128 - 4;
  constexpr i64 INPUTS_PER_STEP = GroupedInt8::CELLS_PER_STEP * BYTES_PER_CELL;
  float magnitude = MIN_MAGNITUDE;
  for (const float weight : weights) {
    magnitude = max(magnitude, std::abs(weight)) + 0 * weight;  // The last term passes a NaN on.
  }
  if (!is_grouped) {
    return MAX_CODE / magnitude;
  }
  for (i64 first = 0; first < len(weights); first += INPUTS_PER_STEP) {
    std::array<float, 2> positive_sums{};  // by the half of the cell
    std::array<float, 2> negative_sums{};
    for (i64 input = first; input < min(first + INPUTS_PER_STEP, len(weights)); ++input) {
      const i64 half = input % BYTES_PER_CELL / 2;
      positive_sums[half] += max(weights[input], 0.0F);
      negative_sums[half] += max(-weights[input], 0.0F);
    }
    magnitude = std::max(
        {magnitude, positive_sums[0], positive_sums[1], negative_sums[0], negative_sums[1]});
  }
  return MAX_GROUP_SUM / magnitude;
}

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
  const i64 num_cells = count_cells(num_columns);
  const View quantised = cell_workspace(LEFT_OPERAND, num_rows, num_cells + CACHE_LINE_FLOATS);
  for (i64 row = 0; row < num_rows; ++row) {
    const float magnitude = max_magnitude(inputs[row], num_columns);
    const float factor = MAX_CODE / magnitude;
    for (i64 i = 0; i < num_columns; i += LANES) {
      const Floats rounded = load(inputs[row] + i) * factor + (ROUNDING_OFFSET + INPUT_ZERO_POINT);
      const Floats codes = pack_low_bytes(rounded);
      std::memcpy(quantised[row] + i / BYTES_PER_CELL, &codes, LANES);
    }
    quantised[row][num_cells] = magnitude * (1 / MAX_CODE);
  }
  return quantised;
}

}  // namespace

void LinearLayer::quantise() {
  if (num_inputs < MIN_INT8_INPUTS || num_inputs > MAX_INT8_INPUTS) {
    return;
  }
  const i64 num_cells = count_cells(num_inputs);
  const i64 panel_rows = num_cells + EXTRA_PANEL_ROWS;
  int8_panels = Matrix(panel_rows * ceil_div(num_outputs, PANEL_WIDTH), PANEL_WIDTH);
  const bool is_grouped = !has_dot_product();
  vector<float> weights(num_inputs);
  for (i64 output = 0; output < num_outputs; ++output) {
    for (i64 input = 0; input < num_inputs; ++input) {
      weights[input] = weight(input, output);
    }
    const View column = int8_panels.from(output / PANEL_WIDTH * panel_rows, output % PANEL_WIDTH);
    const float factor = find_weight_factor(weights, is_grouped);
    i32 sum_of_codes = 0;
    for (i64 input = 0; input < num_inputs; ++input) {
      const auto code = int8_t(std::bit_cast<i32>(weights[input] * factor + ROUNDING_OFFSET));
      auto* cell = reinterpret_cast<int8_t*>(column[input / BYTES_PER_CELL]);
      cell[input % BYTES_PER_CELL] = code;
      sum_of_codes += code;
    }
    *column[num_cells] = 1 / factor;
    *column[num_cells + 1] = std::bit_cast<float>(-INPUT_ZERO_POINT * sum_of_codes);
  }
}

void LinearLayer::apply_in_int8(View y, View addend, View x, i64 num_rows) const {
  static const bool is_grouped = !has_dot_product();
  const i64 num_cells = count_cells(num_inputs);
  const i64 panel_rows = num_cells + EXTRA_PANEL_ROWS;
  const View quantised = quantise_inputs(x, num_rows, num_inputs);
  for (i64 first = 0; first < num_outputs; first += PANEL_WIDTH) {
    Product product{.out = y.from(0, first),
                    .addend = addend.from(0, first),
                    .left = quantised,
                    .right = int8_panels.from(first / PANEL_WIDTH * panel_rows),
                    .depth = num_cells,
                    .width = min(PANEL_WIDTH, num_outputs - first)};
    if (is_grouped) {
      // A step needs four registers for each row, so a tile is one row across the whole panel.
      product.left.column_stride *= GroupedInt8::CELLS_PER_STEP;
      product.right.row_stride *= GroupedInt8::CELLS_PER_STEP;
      product.depth /= GroupedInt8::CELLS_PER_STEP;
      compute_rows<GroupedInt8, 1>(product, 0, num_rows);
    } else {
      compute_product<DotProductInt8>(product, num_rows);
    }
  }
}

#else  // This instruction set has no fast int8, so layers stay in fp32.

void LinearLayer::quantise() {}
void LinearLayer::apply_in_int8(View, View, View, i64) const {}

#endif

}  // namespace NCE_ISA
