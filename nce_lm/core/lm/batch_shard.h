// The forward and backward pass of training, for one thread's shard of a batch.
#pragma once

#include "lm/lstm.h"
#include "lm/shard_noise.h"

namespace NCE_ISA {

// A shard is a range of the batch's sequences. Its used rows are first the input words, then the
// distinct noise words, and then the targets that are not among those.
//
// A name that starts with d_ is the gradient of the loss with respect to that thing.
class alignas(CACHE_LINE_BYTES) BatchShard {
 public:
  BatchShard(const TrainingSetup& setup, i64 shard_index);

  // Fills the results below, and advances the carried state of the shard's sequences. Returns the
  // shard's contribution to the batch's mean loss.
  double compute_gradients(const Batch& new_batch);

 private:
  // A linear layer, made of `num_inputs` columns of a dense parameter and of its gradient.
  struct Linear {
    const DenseParameter& parameter;
    View gradient;
    i64 first_column;
    i64 num_inputs;
    bool use_bf16;

    // y = addend + x · weightᵀ
    void forward(View y, View addend, View x, i64 num_rows) const;
    // d_x = addend + d_y · weight
    void backward(View d_x, View addend, View d_y, i64 num_rows) const;
    // gradient += d_yᵀ · x
    void add_gradient(View x, View d_y, i64 num_rows) const;
  };
  enum DropoutSite : u8 { AT_INPUT, AT_OUTPUT };

  Linear linear(ParameterId id) const;
  Linear word_projection() const;
  Linear output_projection() const;
  View bias(ParameterId id) const { return setup.parameters[id].operand.as_bias(); }
  void add_bias_gradient(ParameterId id, View d_y, i64 num_rows);
  void apply_dropout(DropoutSite site, View to, View from, i64 first_token, i64 count) const;
  bool has_gate() const { return setup.corpus.trie != nullptr; }

  void list_used_rows();
  void forward_inputs();
  void forward_lstm();
  void run_output_block(i64 first_token, i64 count);
  void forward_gate(i64 first_token, i64 count);
  void differentiate_token(i64 token, i64 row);
  double differentiate_mixture(i64 token, i64 row, float softmax_prob);
  void backward_gate(i64 first_token, i64 count);
  void backward_lstm();
  void backward_inputs();

  const TrainingSetup& setup;
  const TrainerSettings& settings;
  const i64 dim;
  const ShardRange range;

 public:
  // The results.
  UsedRows rows;
  vector<Matrix> dense_gradients;  // by `ParameterId`

 private:
  Batch batch{};
  double loss = 0;

  std::unique_ptr<ShardNoise> noise;

  // For each token: the indices of its two words among the used rows.
  vector<i32> input_rows;
  vector<i32> target_rows;

  // For each input row: NUM_WORD_BLOCKS blocks of terms.
  Matrix word_terms;
  Matrix d_word_terms;

  // For each token. The backward pass overwrites the LSTM's gates with their gradients.
  Matrix lstm_gates;
  Matrix d_outputs;
  // The state *before* each token. So the state after it is `num_sequences` rows further on.
  Matrix outputs;
  Matrix cells;
  Matrix d_cells;  // [num_sequences, dim], for the time step in hand
  LeaveOneOutInputs gate_inputs;

  // For each token of the output block in hand. The logits are overwritten with their gradients.
  Matrix dropped_outputs;
  Matrix hidden;
  Matrix d_hidden;
  Matrix gate_inner;
  Matrix d_gate_inner;
  Matrix gate_logits;
};

}  // namespace NCE_ISA
