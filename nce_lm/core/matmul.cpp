#include "tiles.h"

namespace NCE_ISA {

void matmul(View out, View start, View left, View right, i64 rows, i64 depth, i64 width) {
  for (i64 done = 0; done < depth; done += BLOCK_DEPTH) {
    const i64 own = min(depth - done, BLOCK_DEPTH);
    multiply<Fp32>({out, done ? out : start, left.from(0, done), right.from(done), own, width},
                   rows);
  }
}

Weights linear(In<float> weight, In<float> bias, i64 inputs, i64 outputs, float scale) {
  Weights result(inputs, outputs);
  for (i64 unit = 0; unit < outputs; ++unit) {
    result.bias(unit) = bias.empty() ? 0 : scale * bias[unit];
    for (i64 k = 0; k < inputs; ++k) result.at(k, unit) = scale * weight[unit * inputs + k];
  }
  return result;
}

Weights output_layer(In<float> vectors, In<float> offsets, i64 dim) {
  Weights words = linear(vectors, offsets, dim, len(offsets));
  for (i64 unit = len(offsets); unit < padded(len(offsets)); ++unit) words.bias(unit) = -1e30F;
  return words;
}

void transpose(View out, View in, i64 rows, i64 columns) {
  using Four = float __attribute__((vector_size(16)));
  for (i64 row = 0; row < rows; row += 4) {
    for (i64 column = 0; column < columns; column += 4) {
      Four x[4];
      for (i64 n = 0; n < 4; ++n) std::memcpy(&x[n], in[row + n] + column, sizeof(Four));
      for (i64 round = 0; round < 2; ++round) {
        const Four y[4]{__builtin_shufflevector(x[0], x[2], 0, 4, 1, 5),
                        __builtin_shufflevector(x[0], x[2], 2, 6, 3, 7),
                        __builtin_shufflevector(x[1], x[3], 0, 4, 1, 5),
                        __builtin_shufflevector(x[1], x[3], 2, 6, 3, 7)};
        for (i64 n = 0; n < 4; ++n) x[n] = y[n];
      }
      for (i64 n = 0; n < 4; ++n) std::memcpy(out[column + n] + row, &x[n], sizeof(Four));
    }
  }
}

}  // namespace NCE_ISA
