#include "simd/matmul.h"

#include "simd/tiles.h"

namespace NCE_ISA {

void matmul(View out, View addend, View left, View right, i64 num_rows, i64 depth, i64 width) {
  for (i64 first = 0; first < depth; first += BLOCK_DEPTH) {
    const Product block{.out = out,
                        .addend = first == 0 ? addend : out,
                        .left = left.from(0, first),
                        .right = right.from(first),
                        .depth = min(depth - first, BLOCK_DEPTH),
                        .width = width};
    compute_product<Fp32>(block, num_rows);
  }
}

void transpose(View out, View in, i64 num_rows, i64 num_columns) {
  using BlockRow = float __attribute__((vector_size(4 * TRANSPOSE_BLOCK)));
  for (i64 row = 0; row < num_rows; row += TRANSPOSE_BLOCK) {
    for (i64 column = 0; column < num_columns; column += TRANSPOSE_BLOCK) {
      BlockRow block[TRANSPOSE_BLOCK];
      for (i64 i = 0; i < TRANSPOSE_BLOCK; ++i) {
        std::memcpy(&block[i], in[row + i] + column, sizeof(BlockRow));
      }
      // Interleaving row 0 with row 2, and row 1 with row 3, twice over, transposes the block.
      for (i64 round = 0; round < 2; ++round) {
        const BlockRow interleaved[TRANSPOSE_BLOCK]{
            __builtin_shufflevector(block[0], block[2], 0, 4, 1, 5),
            __builtin_shufflevector(block[0], block[2], 2, 6, 3, 7),
            __builtin_shufflevector(block[1], block[3], 0, 4, 1, 5),
            __builtin_shufflevector(block[1], block[3], 2, 6, 3, 7)};
        for (i64 i = 0; i < TRANSPOSE_BLOCK; ++i) {
          block[i] = interleaved[i];
        }
      }
      for (i64 i = 0; i < TRANSPOSE_BLOCK; ++i) {
        std::memcpy(out[column + i] + row, &block[i], sizeof(BlockRow));
      }
    }
  }
}

LinearLayer build_linear_layer(In<float> weights, In<float> biases, i64 num_inputs, i64 num_outputs,
                               float scale) {
  LinearLayer layer(num_inputs, num_outputs);
  for (i64 output = 0; output < num_outputs; ++output) {
    layer.bias(output) = biases.empty() ? 0 : scale * biases[output];
    for (i64 input = 0; input < num_inputs; ++input) {
      layer.weight(input, output) = scale * weights[output * num_inputs + input];
    }
  }
  return layer;
}

LinearLayer build_softmax_layer(In<float> vectors, In<float> biases, i64 dim) {
  const i64 num_classes = len(biases);
  LinearLayer layer = build_linear_layer(vectors, biases, dim, num_classes);
  for (i64 output = num_classes; output < padded(num_classes); ++output) {
    layer.bias(output) = NEGLIGIBLE_SCORE;
  }
  return layer;
}

}  // namespace NCE_ISA
