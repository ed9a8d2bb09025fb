// Trainable weights with their optimizers: AdamW for dense weights, and RMSProp for the rows of an
// embedding table. Python owns the arrays. `lm/nn/optimizers.py` has the same two in torch.
#pragma once

#include <cmath>

#include "simd/matmul.h"

namespace NCE_ISA {

// The decay rates of the running means of the gradient and of its square.
constexpr double BETA_1 = 0.9;
constexpr double BETA_2 = 0.99;
constexpr auto ONE_MINUS_BETA_1 = float(1 - BETA_1);
constexpr auto ONE_MINUS_BETA_2 = float(1 - BETA_2);
constexpr double ADAM_EPSILON = 1e-8;
constexpr float RMS_PROP_EPSILON = 1e-9F;

// AdamW's settings for one step, with its bias corrections folded in.
struct AdamStep {
  AdamStep() = default;
  // The first step has the number 1.
  AdamStep(i64 step_number, double learning_rate, double weight_decay)
      : decay_factor(float(1 - learning_rate * weight_decay)) {
    const double rms_correction = std::sqrt(1 - std::pow(BETA_2, step_number));
    rate = float(learning_rate * rms_correction / (1 - std::pow(BETA_1, step_number)));
    epsilon = float(ADAM_EPSILON * rms_correction);
  }

  float decay_factor = 1;
  float rate = 0;
  float epsilon = 0;
};

// A dense weight matrix with Adam's state. A bias is a matrix of one row, and is not decayed.
struct DenseParameter {
  // These three are [num_rows, num_columns], with no padding.
  Out<float> weights;
  Out<float> gradient_means;
  Out<float> gradient_squares;
  i64 num_rows = 0;
  i64 num_columns = 0;
  RightOperand operand;  // a copy of the weights, laid out for matrix products

  // Checks the arrays against the shape, and builds `operand`.
  void set_shape(i64 rows, i64 columns, bool use_bf16) {
    require(len(weights) == rows * columns);
    require(len(gradient_means) == len(weights) && len(gradient_squares) == len(weights));
    num_rows = rows;
    num_columns = columns;
    operand = RightOperand(rows, columns, use_bf16);
    refresh_operand(0, rows, Matrix(round_up(rows, TRANSPOSE_BLOCK), columns));
  }

  // Takes an AdamW step on one row. `refresh_operand` must follow.
  void update_row(i64 row, const float* __restrict gradient, const AdamStep step) {
    const float decay_factor = num_rows > 1 ? step.decay_factor : 1;
    const i64 count = num_columns;
    float* __restrict weight = &weights[row * count];
    float* __restrict mean = &gradient_means[row * count];
    float* __restrict square = &gradient_squares[row * count];
    for (i64 i = 0; i < count; ++i) {
      mean[i] += ONE_MINUS_BETA_1 * (gradient[i] - mean[i]);
      square[i] += ONE_MINUS_BETA_2 * (gradient[i] * gradient[i] - square[i]);
      weight[i] =
          weight[i] * decay_factor - step.rate * mean[i] / (std::sqrt(square[i]) + step.epsilon);
    }
  }

  // Copies `count` rows of the weights to `operand`. That needs padded rows, so they pass through
  // `workspace`, which is overwritten.
  void refresh_operand(i64 first_row, i64 count, View workspace) {
    for (i64 row = 0; row < count; ++row) {
      std::copy_n(&weights[(first_row + row) * num_columns], num_columns, workspace[row]);
    }
    operand.set_rows(workspace, first_row, count);
  }
};

// The tables' settings for one step.
struct RmsPropStep {
  float rate = 0;
  float total_decay = 0;  // the sum of rate × weight decay over all the steps so far
};

// An embedding table with RMSProp's state. A step touches only the rows that it used.
struct TableParameter {
  // The columns of `row_states`.
  enum RowState : u8 {
    MEAN_SQUARE,      // a running mean of the gradient's square, averaged over the row
    BIAS_CORRECTION,  // the same running mean of 1, since both start at 0
    DECAY_APPLIED,    // the step's `total_decay` when the row was last updated
    ROW_STATE_SIZE
  };

  Out<float> vectors;     // [rows, dim]
  Out<float> row_states;  // [rows, ROW_STATE_SIZE]

  float* row_state(i64 row) const { return &row_states[row * ROW_STATE_SIZE]; }

  // Takes an RMSProp step on one row, and applies the weight decay of all the steps that it missed.
  void update_row(i64 row, const float* gradient, i64 dim, const RmsPropStep& step) const {
    float* state = row_state(row);
    const float mean_square = dot(gradient, gradient, dim) / float(dim);
    state[MEAN_SQUARE] += ONE_MINUS_BETA_2 * (mean_square - state[MEAN_SQUARE]);
    state[BIAS_CORRECTION] += ONE_MINUS_BETA_2 * (1 - state[BIAS_CORRECTION]);
    const float rms = std::sqrt(state[MEAN_SQUARE] / state[BIAS_CORRECTION]);
    const float rate = step.rate / (rms + RMS_PROP_EPSILON);

    const float decay_factor = std::exp(state[DECAY_APPLIED] - step.total_decay);
    state[DECAY_APPLIED] = step.total_decay;
    float* weights = &vectors[row * dim];
    for (i64 i = 0; i < dim; i += LANES) {
      store(weights + i, load(weights + i) * decay_factor - load(gradient + i) * rate);
    }
  }
};

}  // namespace NCE_ISA
