// Scores one word at a time for a decoder, which keeps each hypothesis's state as plain bytes.
#pragma once

#include <memory>
#include <optional>

#include "lm/normaliser.h"
#include "lm/token_buffer.h"
#include "ngrams/count_reader.h"

namespace NCE_ISA {

struct StepResult {
  double log_prob;
  i64 ngram_length;  // of the longest counted n-gram that ends with the word, and at least 1
};

// A state's bytes are, in this order:
// - the LSTM's recurrent state, before it has read the last word;
// - the line's latest words, oldest first: as many as the history cache holds, but at least
//   `Model::context_size`, with line ends before them if there are fewer;
// - an eight-byte tag that identifies the model.
// Python can hash and compare them, and equal states give equal scores.
//
// A decoder tries many words after one state, and most of the work depends only on the state: the
// network, ln Z and the gate. That work is kept for the latest few hundred states. Each further
// word then costs one dot product and its look-ups.
class Stepper {
 public:
  // `index` may be null.
  Stepper(const Normaliser& normaliser, const HashIndex* index, u64 model_tag);

  // Returns the state at the start of a line.
  In<u8> start_state() const { return start; }
  // Returns the state after the latest `step`.
  In<u8> next_state() const { return next; }

  // Whether the bytes are a state of this model.
  bool is_state_of_this_model(In<u8> state) const {
    const bool has_valid_size = len(state) >= len(start) && len(state) <= max_state_bytes &&
                                state.size() % sizeof(i32) == 0;
    return has_valid_size && load_u64(state.last(TAG_BYTES).data()) == model_tag;
  }

  // Scores a word after `state`, and sets `next_state`. After a line end, that is the start state.
  StepResult step(In<u8> state, i32 id) {
    start_step(state, id);
    return finish_step();
  }

  // These are the halves of `step`. The first sets `next_state`, and starts the loads from memory
  // that the second waits for. Whatever a caller does between them therefore takes no extra time.
  void start_step(In<u8> state, i32 id);
  StepResult finish_step();

 private:
  static constexpr size_t TAG_BYTES = sizeof(u64);

  // The work that depends only on a state.
  struct History {
    explicit History(const Model& model);

    vector<u8> state;       // or empty, while the rest is not valid
    vector<u8> next_state;  // but for its last word
    Matrix hidden;
    float log_z = 0;
    Matrix mixture_weights;
    CountReader::Contexts contexts{};
    HistoryCache cache;
  };

  const History& find_history(In<u8> state);
  void compute_history(In<u8> state, History& history);
  void make_room_for_word(vector<u8>& state) const;
  Out<i32> latest_words_of(vector<u8>& state) const;
  i64 longest_ngram_length(const History& history) const;

  const Normaliser& normaliser;
  const Model& model;
  u64 model_tag;
  vector<u8> start;
  vector<u8> next;
  i64 max_state_bytes;

  vector<std::unique_ptr<History>> histories;  // A state's hash says which of them it may use.
  // These are of the latest step.
  const History* latest_history = nullptr;
  i32 latest_id = 0;
  i32 latest_word = 0;  // the same, but <unk> for an unknown word

  TokenBuffer tokens;
  Network::Workspace network_workspace;
  std::optional<CountReader> count_reader;  // if the model has counts
  LogZEstimator log_z_estimator;
  Gate::Workspace gate_workspace;
  GateEvidence evidence;
  Matrix output_vector;
};

}  // namespace NCE_ISA
