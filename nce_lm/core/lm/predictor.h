// Predicts the word after each of several histories, with the exact ln Z.
#pragma once

#include <optional>
#include <unordered_map>

#include "lm/normaliser.h"
#include "lm/token_buffer.h"
#include "ngrams/count_reader.h"

namespace NCE_ISA {

// Some histories, as the network has read them.
struct Histories {
  In<float> hidden;  // [histories, dim]
  // [histories, words], with at least `Model::context_size` words, and all that the cache is to
  // hold. A history with fewer has line ends before it.
  In<i32> latest_words;
};

// A set of words, such as those that start with a space, whose total probability is wanted often.
// Only one thread at a time may use it.
class WordSet {
 public:
  // The sums over those of a context's successors that are in the set.
  struct Successors {
    double num_words = 0;
    double repeats = 0;  // of count - 1
  };

  WordSet(const Model& model, In<u8> is_member);
  WordSet(const WordSet&) = delete;  // Its parts refer to each other.

  const Model& model() const { return members.normaliser.model; }

  // Returns, for each of the [histories, dim] hidden vectors, the probability that the softmax
  // gives to the set.
  vector<double> compute_softmax_probs(In<float> hidden);

  bool contains(i32 word) const { return members.indicators[word] != 0; }

  Successors sum_successors(const Trie& trie, const NgramMatch& match);

 private:
  // Finds ln Σ exp(score) over either the set's words or all the others.
  struct PartialSum {
    PartialSum(const Model& model, In<u8> is_member, bool is_of_members);

    vector<float> indicators;  // for each word, 1 if it is summed and otherwise 0
    Normaliser normaliser;
    LogZEstimator estimator;
    AlignedFloats log_sums;  // for a chunk of histories
  };

  i64 dim;
  PartialSum members;
  PartialSum others;
  Matrix chunk_hidden;
  std::unordered_map<i64, Successors> large_contexts;  // by their n-gram ids
};

// Serves one thread.
class NextWordPredictor {
 public:
  // `output_layer` comes from `Model::build_output_layer`.
  NextWordPredictor(const Model& model, const LinearLayer& output_layer);

  // Fills `log_probs`, which is [histories, vocabulary].
  void compute_distributions(const Histories& histories, Out<float> log_probs);

  // Returns, for each history, ln of the probability that the next word is in the set.
  vector<double> compute_set_log_probs(const Histories& histories, WordSet& set);

  // Draws a word after each history, given a number for each that is uniform in [0, 1). It returns
  // NONE in place of a word if the model's numbers are not finite.
  //
  // It first draws a component of the mixture. So the softmax is computed only for those histories
  // that draw it, and a context's successors are searched and never listed.
  vector<i32> sample(const Histories& histories, In<double> uniforms);

 private:
  i64 count_histories(const Histories& histories) const;
  template <class Visit>
  void for_each_softmax(const Histories& histories, In<i64> rows, Visit visit);
  const NgramMatch* weigh_components(const Histories& histories, i64 row);
  float log_softmax_weight() const { return mixture_weights[SOFTMAX_COMPONENT][0]; }
  float prob_per_repeat(i64 level) const;
  float prob_per_successor(i64 level) const;
  template <class Visit> void for_each_cached_vote(Visit visit) const;
  i32 sample_observed(const NgramMatch* matches, double& uniform) const;

  const Model& model;
  const LinearLayer& output_layer;
  TokenBuffer tokens;
  std::optional<CountReader> count_reader;  // if the model has counts
  Gate::Workspace gate_workspace;
  HistoryCache cache;
  GateEvidence evidence;
  Matrix mixture_weights;  // of the history in hand
  Matrix batch_hidden;
  Matrix batch_scores;
  AlignedFloats observed_probs;  // for each word. It is all zeros between histories.
};

// Runs the network alone, a word at a time, in one thread.
class NetworkStepper {
 public:
  explicit NetworkStepper(const Model& model)
      : model(model), tokens(model, 1), workspace(model.network, false) {}

  // Takes one step for each of several histories, and returns their hidden vectors as
  // [num_rows, dim]. `latest_words` is [num_rows, Model::context_size]. `recurrent_states` is
  // [num_rows, state_size], and each is updated in place by reading the last of its row's words.
  vector<float> advance(In<i32> latest_words, Out<float> recurrent_states, i64 num_rows);

 private:
  const Model& model;
  TokenBuffer tokens;
  Network::Workspace workspace;
};

}  // namespace NCE_ISA
