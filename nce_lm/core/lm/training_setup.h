// What the language model's trainer works on: its settings, the weights, and a batch.
#pragma once

#include "lm/leave_one_out.h"
#include "training/nce_loss.h"
#include "training/optimizers.h"

namespace NCE_ISA {

// The dense parameters, in the order in which torch lists those of a `TorchModel`. A weight is
// [outputs, inputs]. A model without counts has none after PROJECTION_BIAS.
enum ParameterId : u8 {
  GAMMA,
  LSTM_FROM_INPUT,
  LSTM_FROM_HIDDEN,
  LSTM_BIAS,
  PROJECTION,  // Its first `dim` columns read the input word, and the rest read the LSTM's output.
  PROJECTION_BIAS,
  GATE_FROM_COUNTS,
  GATE_INNER_BIAS,
  GATE_FROM_HIDDEN,
  GATE_OUTPUT,
  GATE_OUTPUT_BIAS
};

struct TrainerSettings {
  i64 dim;
  i64 gate_dim;
  i64 window;  // time steps in a batch
  i64 num_sequences;
  i64 num_noise_samples;
  i64 num_shards;  // which is also the number of threads
  Objective objective;
  bool learns_gamma;
  bool use_bf16;
  double noise_ratio;  // Each noise sample weighs noise_ratio / num_noise_samples.
  double log_z_penalty;
  double activation_penalty;  // on the mean square of the hidden vector
  // With counts, a token's NCE loss has the weight m + (1 - m) · r, where m is this number, and r
  // is the *softmax posterior*: the fraction of the token's probability that the softmax gave.
  double min_softmax_weight;
  float input_dropout;
  float output_dropout;  // on the LSTM's output
  double weight_decay;   // of the dense parameters
};

// The first four arrays are [window, num_sequences].
struct Batch {
  In<i32> inputs;
  In<i32> targets;
  In<u8> starts_history;  // whether the LSTM's state is reset at that token
  In<i64> positions;      // of the targets in the corpus
  In<i64> noise;          // [num_noise_samples]: the words that all the tokens share
  i64 dropout_seed;
};

// A word's row in the input table or in the output table.
struct RowKey {
  i64 packed;  // twice the word, plus 1 for the output table

  static RowKey input(i64 word) { return {2 * word}; }
  static RowKey output(i64 word) { return {2 * word + 1}; }
  i64 word() const { return packed >> 1; }
  bool is_output() const { return (packed & 1) != 0; }
};

// The arrays belong to Python, and training changes the `Out` ones in place.
struct TrainingSetup {
  TrainerSettings settings;
  vector<DenseParameter> parameters;  // by `ParameterId`
  vector<TableParameter> tables;      // the input and the output table, or one if they are tied
  In<float> log_unigram;              // [vocabulary]
  In<float> log_noise_probs;          // [vocabulary]
  // The LSTM's state for each sequence, from one step to the next. Both are [num_sequences, dim].
  Out<float> carried_outputs;
  Out<float> carried_cells;
  CountedCorpus corpus;

  const TableParameter& table_for(RowKey key) const {
    return key.is_output() ? tables.back() : tables.front();
  }
  float* vector_for(RowKey key) const { return &table_for(key).vectors[key.word() * settings.dim]; }
};

}  // namespace NCE_ISA
