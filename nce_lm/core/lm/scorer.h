// Turns token ids into log-probabilities. Start here to follow the scoring of a line.
//
// Each chunk of tokens passes through four stages:
// 1. the network computes a hidden vector from each token's history (network.h);
// 2. the softmax scores the token, and subtracts ln Z (normaliser.h);
// 3. the trie finds the counts of the token's n-grams (ngrams/trie.h);
// 4. the gate mixes the softmax's probability with those from the counts (gate.h).
// A single token goes through the same stages, so a line's words add up to exactly its score.
#pragma once

#include "lm/normaliser.h"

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

// What a decoder remembers of one of its last token's matches: enough to look up the next token.
struct [[gnu::packed]] SavedMatch {
  i64 count;
  i64 context_length;
  i64 ngram;
};

// All that the model knows of a history, for scoring one word at a time. It is a view of bytes in
// which the fields lie end to end, in this order.
struct DecoderState {
  Out<float> recurrent_state;  // the LSTM's, before it has read the last word
  Out<i32> latest_words;       // `Scorer::context_size` of them, oldest first
  Out<SavedMatch> matches;     // of the last word, for all its contexts but the longest
};

struct StepResult {
  double log_prob;
  i64 ngram_length;  // of the longest counted n-gram that ends with the word, and at least 1
};

// Runs a model in one thread.
//
// An id below 0 is an unknown word. The model sees <unk>, and the id's bits are the float32
// log-probability of the word's spelling.
class Scorer {
 public:
  explicit Scorer(const Normaliser& normaliser);

  // Scores as many tokens of `ids`, from `first` on, as `results.log_probs` has space for.
  //
  // If `history_start` is NONE, each line is a history of its own. Otherwise all the tokens share
  // one history, which starts at that index. If it `continues`, this scorer's last call was for
  // earlier tokens of the same `ids`, so it need not read those again.
  //
  // `given_matches` is empty, or else is [tokens, order - 1, MATCH_FIELDS] and is used in place of
  // look-ups in the trie.
  void score(In<i32> ids, i64 first, i64 history_start, bool continues, In<i64> given_matches,
             const TokenResults& results);

  // Scores one word after a state, and advances the state past it.
  StepResult step(const DecoderState& state, i32 id);

  // Takes one step of the network for each of several histories, and returns their hidden vectors
  // as [num_rows, dim]. `latest_words` is [num_rows, context_size]. `recurrent_states` is
  // [num_rows, state_size], and each is updated in place by reading the last of its row's words.
  vector<float> advance_network(In<i32> latest_words, Out<float> recurrent_states, i64 num_rows);

  // Fills `log_probs`, which is [rows, vocabulary], with the exact distribution of the next word
  // after each history. `hidden` is [rows, dim], `latest_words` is [rows, context_size], and
  // `output_layer` comes from `Model::build_output_layer`.
  void compute_distributions(const LinearLayer& output_layer, In<float> hidden,
                             In<i32> latest_words, Out<float> log_probs);

  i64 state_size() const { return model.network.state_size(); }

  // How many of the latest words the counts or the network read directly.
  const i64 context_size;

 private:
  TokenRange load_tokens(In<i32> ids, i64 first, i64 count, i64 history_start);
  TokenRange load_one_token(In<i32> latest_words, i32 id);
  void catch_up(In<i32> ids, i64 first, i64 history_start, bool continues);

  void prefetch_output(i32 word) const;
  const NgramMatch* look_up_matches(const TokenRange& chunk);
  void compute_softmax(const TokenRange& chunk, View hidden);
  void mix_in_counts(View hidden, const NgramMatch* chunk_matches, i64 num_tokens);
  double final_log_prob(i64 token, i32 id) const;
  void write_results(In<i32> chunk_ids, View hidden, const NgramMatch* chunk_matches,
                     const TokenResults& results, i64 offset) const;

  void restore_matches(In<SavedMatch> saved, const TokenRange& token);
  float spread_count_probs(View hidden, In<i32> latest_words, float* count_probs);

  const Normaliser& normaliser;
  const Model& model;
  const i64 num_levels;  // the lengths of context that the counts have, or 0 without counts
  i64 num_read = 0;      // the tokens of `ids` that the recurrent state covers, after `score`

  // The tokens in hand, after context_size + 1 earlier ones. A `TokenRange` points into these.
  vector<i32> words;
  vector<u8> starts_history;

  Network::Workspace network_workspace;
  LogZEstimator log_z_estimator;
  Gate::Workspace gate_workspace;
  vector<NgramMatch> matches;
  Matrix output_vectors;  // [CHUNK_SIZE, dim]: those of the chunk's own words
  Matrix word_scores;     // for `compute_distributions`, which allocates it

  // The results for the chunk in hand.
  AlignedFloats chunk_log_probs;
  AlignedFloats chunk_log_zs;
  AlignedFloats chunk_posteriors;
};

}  // namespace NCE_ISA
