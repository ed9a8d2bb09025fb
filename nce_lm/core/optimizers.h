// The trainer's weights, with the two optimizers of `nn/optimizers.py`.
#pragma once

#include <cmath>

#include "matmul.h"

namespace NCE_ISA {

// What changes from step to step.
struct Rates {
  float mean_rate, square_rate, shrinking, dense_rate, dense_epsilon;
  float row_memory, row_rate, row_epsilon, decay_due;
};

// A dense weight with Adam's state, and two padded copies to multiply by. A vector is one row.
struct Parameter {
  Out<float> weight, mean, square;
  i64 rows = 0, columns = 0;
  bool decays = false;
  Matrix plain, transposed;

  void lay_out(i64 height, i64 width) {
    require(len(weight) == height * width && len(mean) == len(weight) &&
            len(square) == len(weight));
    rows = height, columns = width;
    plain = Matrix::skewed(rows, columns), transposed = Matrix::skewed(columns, rows);
    for (i64 row = 0; row < rows; ++row) publish(row);
  }

  // The row of `plain` holds its gradient.
  void adam(i64 row, const Rates& rates) {
    const Rates r = rates;
    const float shrinking = decays ? r.shrinking : 1, *__restrict gradients = plain[row];
    float* __restrict weights = &weight[row * columns];
    float* __restrict means = &mean[row * columns];
    float* __restrict squares = &square[row * columns];
    for (i64 at = 0, end = columns; at < end; ++at) {
      means[at] += r.mean_rate * (gradients[at] - means[at]);
      squares[at] += r.square_rate * (gradients[at] * gradients[at] - squares[at]);
      weights[at] = weights[at] * shrinking -
                    r.dense_rate * means[at] / (std::sqrt(squares[at]) + r.dense_epsilon);
    }
  }

  void publish(i64 row) {
    std::copy_n(&weight[row * columns], columns, plain[row]);
    for (i64 at = 0; at < columns; ++at) transposed[at][row] = plain[row][at];
  }
};

// Words' vectors, with three numbers of RMSProp's state for each.
struct Embedding {
  Out<float> vectors, states;

  void rms_prop(i64 word, const float* gradient, i64 dim, const Rates& r) const {
    float *state = &states[3 * word], *vector = &vectors[word * dim];
    state[0] =
        r.row_memory * state[0] + (1 - r.row_memory) * dot(gradient, gradient, dim) / float(dim);
    state[1] = r.row_memory * state[1] + (1 - r.row_memory);
    const float rate = r.row_rate / (std::sqrt(state[0] / state[1]) + r.row_epsilon);
    const float shrinking = std::exp(std::exchange(state[2], r.decay_due) - r.decay_due);
    for (i64 at = 0; at < dim; at += LANES)
      store(vector + at, load(vector + at) * shrinking - load(gradient + at) * rate);
  }
};

}  // namespace NCE_ISA
