// Trains a classifier, by SGD on the features' rows and Adagrad on the labels' vectors.
// `classifier/training/fitting.py` drives it, and classifier.h says what the model computes.
#pragma once

#include "classifier/dictionary.h"
#include "training/nce_loss.h"

namespace NCE_ISA {

// The examples, the settings and the weights, which all threads change at once without locks.
struct LabelModel {
  const Dictionary* dictionary;
  Texts texts;
  // The labels of text i are labels[label_offsets[i]:label_offsets[i + 1]].
  In<i32> labels;
  In<i64> label_offsets;

  i64 dim;
  i64 batch_size;
  Objective objective;
  // If the labels are exclusive, a text that has several stands for a random one of them each time.
  // Otherwise each label is a separate yes-or-no question, and the objective must be BINARY.
  bool are_exclusive;
  float dropout;      // the probability of leaving out each of a text's features
  float output_rate;  // the learning rate of the labels' vectors

  Out<float> feature_table;  // [rows, dim]
  Out<float> label_vectors;  // [labels, dim]
  Out<float> label_biases;   // [labels]
  // [labels, 2]: Adagrad's sums of squared gradients, for a label's vector and for its bias.
  Out<float> gradient_squares;
  In<float> row_rates;        // [rows]: each row's factor on the learning rate
  In<float> log_noise_probs;  // [labels]
  In<u8> may_learn_secrets;   // [rows]: whether each row may learn from a possible secret

  // Takes a step for each batch of the texts with the `chosen` indices, and returns the summed
  // loss, which covers only one true label of each text. The `noise` labels are divided equally
  // among the batches. With none, each meets every label.
  double learn(In<i64> chosen, In<i32> noise, float learning_rate, u64 seed) const;
};

}  // namespace NCE_ISA
