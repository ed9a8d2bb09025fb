// Turns token ids into log-probabilities. Start here to follow the scoring of a line.
//
// Each chunk of tokens passes through four stages:
// 1. the network computes a hidden vector from each token's history (network.h);
// 2. the counts of the token's n-grams are looked up (ngrams/count_reader.h), and the history's
//    own words are searched (history_cache.h);
// 3. the softmax scores the token, and subtracts ln Z (normaliser.h);
// 4. the gate mixes the softmax's probability with those from stage 2 (gate.h).
// stepper.h takes single words through the same stages, so they add up to exactly a line's score.
#pragma once

#include <optional>

#include "lm/normaliser.h"
#include "lm/token_buffer.h"
#include "ngrams/count_reader.h"

namespace NCE_ISA {

// Where `Scorer::score` writes each token's results. Any but the first may be empty, to skip it.
struct TokenResults {
  Out<double> log_probs;
  Out<float> log_zs;
  Out<float> softmax_posteriors;  // the fraction of the probability that came from the softmax
  Out<i32> longest_ngram_counts;  // the count of the token's longest n-gram, capped at 2
  // [tokens, dim]. If these are wanted, the counts are skipped: `log_probs` are the softmax's.
  Out<float> hidden;
};

// Scores running text in one thread.
class Scorer {
 public:
  // `index` may be null.
  Scorer(const Normaliser& normaliser, const HashIndex* index);

  // Scores as many tokens of `ids`, from `first` on, as `results.log_probs` has space for.
  //
  // If `history_start` is NONE, each line is a history of its own. Otherwise all the tokens share
  // one history, which starts at that index. If it `continues`, this scorer's last call was for
  // earlier tokens of the same `ids`, so it need not read those again.
  //
  // `given_counts` is empty, or else has the `TokenCounts` of all of `ids`, to use in place of
  // look-ups.
  void score(In<i32> ids, i64 first, i64 history_start, bool continues, In<float> given_counts,
             const TokenResults& results);

 private:
  void catch_up(In<i32> ids, i64 first, i64 history_start, bool continues);
  void find_counts(const TokenRange& chunk, In<float> given_counts, i64 text_size, i64 position);
  void search_history(In<i32> ids, i64 position, i64 count, i64 history_start);
  void compute_softmax(In<i32> words, View hidden);
  void write_results(In<i32> chunk_ids, View hidden, const TokenResults& results, i64 offset) const;

  const Normaliser& normaliser;
  const Model& model;
  i64 num_read = 0;  // the tokens of `ids` that the recurrent state covers, after `score`

  TokenBuffer tokens;
  Network::Workspace network_workspace;
  std::optional<CountReader> count_reader;  // if the model has counts
  HistoryCache cache;
  LogZEstimator log_z_estimator;
  Gate::Workspace gate_workspace;

  // These are for the chunk in hand.
  GateEvidence evidence;
  Matrix output_vectors;
  Matrix mixture_weights;
  AlignedFloats chunk_log_probs;
  AlignedFloats chunk_log_zs;
  AlignedFloats chunk_posteriors;
};

}  // namespace NCE_ISA
