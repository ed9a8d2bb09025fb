// The forward and backward pass of training, for one thread's shard of a batch.
#pragma once

#include "lm/lstm.h"
#include "lm/training_setup.h"

namespace NCE_ISA {

// Multipliers for 32-bit hashes. Dropout's hash uses all three in turn.
constexpr std::array<u32, 3> HASH_FACTORS{0x45D9F3B, 0x2C1B3C6D, 0x297A2D39};
constexpr i64 ROW_PREFETCH_DISTANCE = 8;  // table rows

// A list of table rows, with a hash table for finding those that it already has.
class RowList {
 public:
  explicit RowList(i64 max_size) : slots(std::bit_ceil(u64(2 * max_size))) {}

  i64 size() const { return len(keys); }
  RowKey operator[](i64 index) const { return keys[index]; }

  void clear() {
    keys.clear();
    std::ranges::fill(slots, 0);
  }

  // Appends a row, even a repeated one, and returns its index. `find_or_append` will not see it.
  i32 append(RowKey key) {
    keys.push_back(key);
    return i32(size() - 1);
  }

  i32 find_or_append(RowKey key) {
    for (u64 probe = (u64(key.packed) * HASH_FACTORS[1]) >> 12;; ++probe) {
      i32& slot = slots[probe & (slots.size() - 1)];
      if (slot == 0) {
        slot = append(key) + 1;
      }
      if (keys[slot - 1].packed == key.packed) {
        return slot - 1;
      }
    }
  }

 private:
  vector<RowKey> keys;
  vector<i32> slots;  // Each holds an index plus one, or 0 if it is empty.
};

// A shard is a range of the batch's sequences. Its tokens are numbered time step by time step, as
// step · num_sequences + sequence.
//
// The table rows that it needs are copied into one matrix, in the order of `used_rows`: first the
// input words, then the distinct noise words, and then the targets that are not among those.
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
  void gather_rows();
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
  const i64 first_sequence;
  const i64 num_sequences;
  const i64 num_tokens;

 public:
  // The results.
  const i64 max_rows;
  RowList used_rows;
  Matrix row_gradients;            // [used rows, dim]
  vector<Matrix> dense_gradients;  // by `ParameterId`

 private:
  Batch batch{};
  double loss = 0;

  // For each token: its index in the batch's arrays, and those of its two words in `used_rows`.
  vector<i64> batch_indices;
  vector<i32> input_rows;
  vector<i32> target_rows;

  // For each used row. The offsets turn a product with a hidden vector into a score, and into Δ.
  i64 num_input_rows = 0;
  i64 num_noise_rows = 0;
  Matrix row_vectors;
  vector<float> score_offsets;
  vector<float> delta_offsets;
  // For each noise row: the summed weight of its draws, and its vector again.
  vector<float> noise_weights;
  RightOperand noise_vectors;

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

  // For each token of the output block in hand. The last two are overwritten with their gradients.
  Matrix dropped_outputs;
  Matrix hidden;
  Matrix d_hidden;
  Matrix gate_inner;
  Matrix d_gate_inner;
  Matrix gate_logits;
  Matrix noise_scores;
};

}  // namespace NCE_ISA
