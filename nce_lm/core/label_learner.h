// Trains a classifier by SGD. `classifier/fitting.py` drives it.
#pragma once

#include "dictionary.h"
#include "matmul.h"
#include "nce.h"

namespace NCE_ISA {

// The weights, which all threads change without locks.
struct LabelModel {
  const Dictionary* dictionary;
  Texts texts;
  In<i32> labels;
  In<i64> label_edges;
  i64 dim, batch;
  Objective objective;
  bool are_exclusive;  // or else the objective is BINARY
  float dropout, output_rate;
  Out<float> table, vectors, biases, squares;
  In<float> rates, log_q;
  In<u8> may_learn_secrets;  // for each row: whether it may learn from a possible secret

  // Each batch has an equal part of the noise or, with none, meets every label. Returns the loss.
  double learn(In<i64> chosen, In<i32> noise, float rate, u64 seed) const;
};

}  // namespace NCE_ISA
