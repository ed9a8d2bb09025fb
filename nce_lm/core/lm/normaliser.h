// Finds ln Z, the logarithm of the softmax's denominator, exactly or by one of three estimates.
// "Normalising" in docs/mathematics.md defines them.
#pragma once

#include "lm/model.h"

namespace NCE_ISA {

// A model together with a way of normalising its scores. It is only read, so threads share it.
struct Normaliser {
  enum Method : u8 {
    HEAD,      // ln Σ exp(hidden · vector + offset) over the few rows of a learnt ln Z head
    CONSTANT,  // the same number for every token
    WORD_SUM   // a sum over the vocabulary, which is exact, or over a weighted shortlist of it
  };

  // The method is HEAD if `head_offsets` is not empty, and `head_vectors` is then [rows, dim]. Or
  // else it is CONSTANT if `constant_log_z` is not NaN. Or else it is WORD_SUM, where
  // `shortlist_weights` has a weight for each word, or is empty to give each a weight of 1.
  Normaliser(const Model& model, In<float> head_vectors, In<float> head_offsets,
             In<float> shortlist_weights, float constant_log_z, bool charges_spelling,
             bool use_int8);

  // Turns the words' scores into log-probabilities under the softmax, in place. `log_zs` come from
  // a `LogZEstimator`, and are first corrected for the words' own terms. Both rows are padded.
  void normalise(In<i32> words, float* scores, float* log_zs) const;

  // Writes the tokens' final log-probabilities. An id below 0 is an unknown word: the model has
  // scored <unk>, and the id's bits are the float32 log-probability of the word's spelling.
  void finish_log_probs(In<i32> ids, const float* log_probs, double* finished) const {
    // Adding and subtracting this rounds to a multiple of 2⁻³², so that log-probabilities add up
    // to the same total in any order.
    constexpr double OFFSET = 0x1.8p20;
    const i32 spelling_mask = charges_spelling ? ~0 : 0;
    for (i64 i = 0; i < len(ids); ++i) {
      const auto spelling = std::bit_cast<float>(min(ids[i], 0) & spelling_mask);
      finished[i] = double{log_probs[i]} + spelling + OFFSET - OFFSET;
    }
  }

  const Model& model;
  Method method;
  bool charges_spelling;  // whether an unknown word pays for its spelling as well as for <unk>
  bool use_int8;          // for the network, the gate and the head

  LinearLayer head;
  i64 head_size;

  float constant_log_z;

  In<float> shortlist_weights;
  vector<i32> summed_words;      // those whose weight is not 0
  vector<float> summed_offsets;  // for each of those, its score offset plus ln of its weight
};

// Finds ln Z from hidden vectors alone, in one thread.
class LogZEstimator {
 public:
  explicit LogZEstimator(const Normaliser& normaliser);

  // `hidden` is [num_tokens, dim], for at most CHUNK_SIZE tokens. It must have space for a whole
  // number of TRANSPOSE_BLOCK rows, and `log_zs` must be padded.
  void estimate(View hidden, i64 num_tokens, float* log_zs);

  // Keeps a decoded copy of the vectors of all the words that WORD_SUM adds up. That is worth its
  // memory if each estimate is for only a few dozen tokens.
  void keep_all_word_vectors();

 private:
  void read_word_vectors(i64 first_word, i64 num_words);
  void estimate_by_word_sum(View hidden, i64 num_tokens, float* log_zs);
  void add_block_of_words(i64 first_word, i64 num_words, i64 num_tokens);

  const Normaliser& normaliser;
  Matrix scores;  // a block of tokens by the head's rows, or a block of words by a block of tokens

  // The workspace of WORD_SUM. Its sum for a token is scaled_sums[token] · exp max_scores[token].
  Matrix word_vectors;                // [words, dim + 1]: each word's vector, and then its offset
  bool has_all_word_vectors = false;  // and not just those of one block
  Matrix hidden_columns;              // [dim + 1, tokens]: each token's hidden vector, and then a 1
  AlignedFloats max_scores;
  AlignedFloats scaled_sums;
};

// Returns ln Σ exp(hidden[t] · vectors[w] + offsets[w]) over w, for each t. `hidden` is
// [tokens, dim], and `vectors` is [words, dim].
vector<float> compute_log_partition(In<float> hidden, In<float> vectors, In<float> offsets);

}  // namespace NCE_ISA
