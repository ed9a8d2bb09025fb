// The gate's inputs for training tokens, each as if that one token had not been counted.
//
// Every n-gram of the training text is in the counts. Without this, the gate would learn that the
// longest context never fails, which is false for new text.
#pragma once

#include "lm/gate.h"

namespace NCE_ISA {

// A training corpus, and how it was counted.
struct CountedCorpus {
  const Trie* trie;  // or null, if the model has no counts
  In<i32> ids;
  In<i64> min_counts;  // [order + 1]: the lowest count that was kept, by the n-gram's length
  // A large corpus is counted only in part: the first `counted_per_block` positions of every
  // `block_length`. A length of 0 means that all of it was counted.
  i64 block_length;
  i64 counted_per_block;
  // The rest is for the history cache. A model without one has no `log_unigram`.
  In<float> log_unigram;
  In<i64> document_starts;  // or none, if each line is a history

  GateLayout gate_layout() const {
    return {trie != nullptr ? trie->order() : 0, !log_unigram.empty()};
  }
};

// Computes the gate's inputs for a batch of [window, num_sequences] tokens, in one thread.
class LeaveOneOutInputs {
 public:
  LeaveOneOutInputs(const CountedCorpus& corpus, i64 window, i64 num_sequences);

  // Fills the matrices below. The token at a time step of a sequence has the index
  // positions[step · step_stride + sequence] in the corpus.
  void compute(const i64* positions, i64 step_stride);

  // These are the transposes of those in `GateInputs`. A token's row is
  // step · num_sequences + sequence.
  Matrix features;
  Matrix presences;
  Matrix probs;

 private:
  // Where a word of `text` came from.
  struct Origin {
    i64 token;     // its row, or NONE if it is there only as context
    i64 position;  // in the corpus
  };
  void assemble_text(const i64* positions, i64 step_stride);
  void search_histories(const i64* positions, i64 step_stride);

  CountedCorpus corpus;
  i64 window;
  i64 num_sequences;
  vector<i32> text;
  vector<Origin> origins;
  vector<NgramMatch> matches;
  HistoryCache cache;
  GateEvidence evidence;
  GateInputs inputs;
};

// The same for training in torch. `positions` is [window, num_sequences]. It returns a row for each
// position, with the gate's features, each component's prior logit, and the token's log-probability
// under each component after the softmax, side by side.
vector<float> compute_leave_one_out_features(const CountedCorpus& corpus, In<i64> positions,
                                             i64 num_sequences);

}  // namespace NCE_ISA
