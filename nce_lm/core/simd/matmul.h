// Matrix products, in fp32 (matmul.cpp), int8 (int8.cpp) and bf16 (bf16.cpp).
//
// Every product is `out = addend + left · right`, where `left` is [num_rows, depth], `right` is
// [depth, width], and the other two are [num_rows, width]. The addend may be `out` itself, and an
// empty one, {}, counts as zero. The width is rounded up to whole vectors. A row of the result does
// not depend on which other rows are computed with it.
#pragma once

#include "simd/matrix.h"

namespace NCE_ISA {

void matmul(View out, View addend, View left, View right, i64 num_rows, i64 depth, i64 width);

// The same with both operands rounded to bf16, if they are large enough for that to save time.
// Their rows must be padded. It may be called only if `has_fast_bf16()`.
void matmul_bf16(View out, View addend, View left, View right, i64 num_rows, i64 depth, i64 width);
bool has_fast_bf16();

// out += left · right, by one of the two products above.
inline void add_product(bool use_bf16, View out, View left, View right, i64 num_rows, i64 depth,
                        i64 width) {
  const auto product = use_bf16 ? matmul_bf16 : matmul;
  product(out, out, left, right, num_rows, depth, width);
}

// `transpose` moves square blocks of this size, so both matrices need space for whole blocks.
constexpr i64 TRANSPOSE_BLOCK = 4;

// Writes the transpose of `in`, which is [num_rows, num_columns], to `out`.
void transpose(View out, View in, i64 num_rows, i64 num_columns);

// A matrix W that is the right operand of many products between changes, as a weight is in
// training. It keeps both W and Wᵀ. In bf16 they are rounded once, and not for every product.
class RightOperand {
 public:
  RightOperand() = default;
  RightOperand(i64 num_rows, i64 num_columns, bool use_bf16);

  // Replaces `count` rows of W, starting at `first_row`. That must be a multiple of
  // TRANSPOSE_BLOCK, and `rows` must have space for whole blocks.
  void set_rows(View rows, i64 first_row, i64 count);

  // These two use the block B = W[:num_rows, first_column : first_column + num_columns].
  // out = addend + left · B, where `left` is [count, num_rows].
  void multiply(View out, View addend, View left, i64 count, i64 num_rows, i64 num_columns,
                i64 first_column = 0) const;
  // out = addend + left · Bᵀ, where `left` is [count, num_columns].
  void multiply_transposed(View out, View addend, View left, i64 count, i64 num_rows,
                           i64 num_columns, i64 first_column = 0) const;

  // Returns an addend that adds W, which must be a single row, to every row of a product.
  View as_bias() const { return matrix.first_row_repeated(); }

 private:
  Matrix matrix;
  Matrix transposed;
  i64 total_columns = 0;
  bool is_bf16 = false;
};

// y = x · weights + biases, with constant weights. They are stored in *panels* of 64 columns, each
// of which is contiguous in memory.
class LinearLayer {
 public:
  static constexpr i64 PANEL_WIDTH = 64;

  LinearLayer() = default;
  // It starts as zeros.
  LinearLayer(i64 num_inputs, i64 num_outputs)
      : num_inputs(num_inputs),
        num_outputs(num_outputs),
        panels(num_inputs * ceil_div(num_outputs, PANEL_WIDTH), PANEL_WIDTH),
        biases(1, num_outputs) {}

  float& weight(i64 input, i64 output) {
    return panels[output / PANEL_WIDTH * num_inputs + input][output % PANEL_WIDTH];
  }
  float& bias(i64 output) { return biases[0][output]; }

  // Makes an int8 copy of the weights, if this processor and this size gain by it. Without that
  // copy, `use_int8` below has no effect.
  void quantise();

  // y = biases + x · weights. For int8, the padding of x's rows must be zero.
  void apply(View y, View x, i64 num_rows, bool use_int8 = false) const {
    apply_with_addend(y, biases.first_row_repeated(), x, num_rows, use_int8);
  }

  // y += x · weights, without the biases.
  void accumulate(View y, View x, i64 num_rows, bool use_int8 = false) const {
    apply_with_addend(y, y, x, num_rows, use_int8);
  }

 private:
  void apply_with_addend(View y, View addend, View x, i64 num_rows, bool use_int8) const {
    if (use_int8 && int8_panels.data != nullptr) {
      apply_in_int8(y, addend, x, num_rows);
      return;
    }
    for (i64 first = 0; first < num_outputs; first += PANEL_WIDTH) {
      const View panel = panels.from(first / PANEL_WIDTH * num_inputs);
      const i64 width = min(PANEL_WIDTH, num_outputs - first);
      matmul(y.from(0, first), addend.from(0, first), x, panel, num_rows, num_inputs, width);
    }
  }
  void apply_in_int8(View y, View addend, View x, i64 num_rows) const;

  i64 num_inputs = 0;
  i64 num_outputs = 0;
  Matrix panels;
  Matrix biases;
  Matrix int8_panels;
};

// Builds a layer from torch's layout, where `weights` is [num_outputs, num_inputs]. The biases may
// be empty. Both are multiplied by `scale`.
LinearLayer build_linear_layer(In<float> weights, In<float> biases, i64 num_inputs, i64 num_outputs,
                               float scale = 1);

// Builds the layer in front of a softmax, from `vectors`, which is [classes, dim], and a bias for
// each class. It writes NEGLIGIBLE_SCORE to the padding after the classes' scores.
LinearLayer build_softmax_layer(In<float> vectors, In<float> biases, i64 dim);

}  // namespace NCE_ISA
