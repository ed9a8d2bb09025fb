// What the language model's trainer works on: its settings, the weights, and a batch.
#pragma once

#include "lm/leave_one_out.h"
#include "lm/noise_sampler.h"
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

// Where the noise words come from. Under IN_BATCH they are the targets of the other sequences.
enum NoiseSource : u8 { DRAWN_FOR_BATCH, DRAWN_FOR_TOKEN, IN_BATCH };

struct TrainerSettings {
  i64 dim;
  i64 gate_dim;
  i64 window;  // time steps in a batch
  i64 num_sequences;
  i64 num_noise_samples;  // for each token
  i64 num_shards;         // which is also the number of threads
  Objective objective;
  NoiseSource noise_source;
  bool learns_gamma;
  bool use_bf16;
  double noise_ratio;  // what a token's noise samples weigh in all
  double log_z_penalty;
  double activation_penalty;  // on the mean square of the hidden vector
  // With counts, a token's NCE loss has the weight m + (1 - m) · r, where m is this number, and r
  // is the *softmax posterior*: the fraction of the token's probability that the softmax gave.
  double min_softmax_weight;
  float input_dropout;
  float output_dropout;  // on the LSTM's output
  double weight_decay;   // of the dense parameters

  float draw_weight() const { return float(noise_ratio / double(num_noise_samples)); }
};

// The arrays are [window, num_sequences].
struct Batch {
  In<i32> inputs;
  In<i32> targets;
  In<u8> starts_history;  // whether the LSTM's state is reset at that token
  In<i64> positions;      // of the targets in the corpus
  u64 seed;               // All that is random in the step follows from it.

  // The step's noise words are drawn with consecutive counters, token by token if each has its own.
  u64 first_noise_counter() const { return seed; }
  // Dropout's hashes take 32 bits.
  i64 dropout_seed() const { return i64(seed >> 32); }
};

// The range of a batch's sequences that one thread takes. Its tokens are numbered time step by time
// step, as step · num_sequences + sequence.
struct ShardRange {
  ShardRange(const TrainerSettings& settings, i64 shard_index)
      : first_sequence(settings.num_sequences * shard_index / settings.num_shards),
        num_sequences(settings.num_sequences * (shard_index + 1) / settings.num_shards -
                      first_sequence),
        num_tokens(settings.window * num_sequences) {
    for (i64 step = 0; step < settings.window; ++step) {
      for (i64 sequence = 0; sequence < num_sequences; ++sequence) {
        batch_indices.push_back(step * settings.num_sequences + first_sequence + sequence);
      }
    }
  }

  i64 first_sequence;
  i64 num_sequences;
  i64 num_tokens;
  vector<i64> batch_indices;  // each token's index in the batch's arrays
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
  NoiseSampler sampler;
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
