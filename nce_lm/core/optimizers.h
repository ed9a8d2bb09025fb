// The trainer's weights, with the two optimizers of `nn/optimizers.py`.
#pragma once

#include <cmath>

#include "matmul.h"

namespace NCE_ISA {

// What changes from step to step.
struct Rates {
  static constexpr float MEAN = 0.1F, SQUARE = 0.01F;  // that a running mean moves by
  Rates() = default;
  Rates(i64 steps, double rate, double weight_decay, float row_rate, float decay_due)
      : shrinking(float(1 - rate * weight_decay)), row_rate(row_rate), decay_due(decay_due) {
    const double root = std::sqrt(1 - std::pow(0.99, steps));
    dense_rate = float(rate * root / (1 - std::pow(0.9, steps))), epsilon = float(1e-8 * root);
  }
  float shrinking = 1, dense_rate = 0, epsilon = 0, row_rate = 0, decay_due = 0;
};

// A dense weight with Adam's state, and a copy to multiply by. A vector is one row.
struct Parameter {
  Out<float> weight, mean, square;
  i64 rows = 0, columns = 0;
  Factor factor;

  void lay_out(i64 height, i64 width, bool in_bf16) {
    require(len(weight) == height * width && len(mean) == len(weight) &&
            len(square) == len(weight));
    rows = height, columns = width, factor = {rows, columns, in_bf16};
    publish(Matrix(padded(rows, 4), columns), 0, rows);
  }

  void adam(i64 row, const float* __restrict gradients, const Rates& rates) {
    const Rates r = rates;
    const float shrinking = rows > 1 ? r.shrinking : 1;
    float* __restrict weights = &weight[row * columns];
    float* __restrict means = &mean[row * columns];
    float* __restrict squares = &square[row * columns];
    for (i64 at = 0, end = columns; at < end; ++at) {
      means[at] += Rates::MEAN * (gradients[at] - means[at]);
      squares[at] += Rates::SQUARE * (gradients[at] * gradients[at] - squares[at]);
      weights[at] =
          weights[at] * shrinking - r.dense_rate * means[at] / (std::sqrt(squares[at]) + r.epsilon);
    }
  }

  // By way of padded rows.
  void publish(View spare, i64 first, i64 count) {
    for (i64 row = 0; row < count; ++row)
      std::copy_n(&weight[(first + row) * columns], columns, spare[row]);
    factor.set(spare, first, count);
  }
};

// Words' vectors, with three numbers of RMSProp's state for each.
struct Embedding {
  Out<float> vectors, states;

  void rms_prop(i64 word, const float* gradient, i64 dim, const Rates& r) const {
    float *state = &states[3 * word], *vector = &vectors[word * dim];
    state[0] += Rates::SQUARE * (dot(gradient, gradient, dim) / float(dim) - state[0]);
    state[1] += Rates::SQUARE * (1 - state[1]);
    const float rate = r.row_rate / (std::sqrt(state[0] / state[1]) + 1e-9F);
    const float shrinking = std::exp(std::exchange(state[2], r.decay_due) - r.decay_due);
    for (i64 at = 0; at < dim; at += LANES)
      store(vector + at, load(vector + at) * shrinking - load(gradient + at) * rate);
  }
};

}  // namespace NCE_ISA
