// Trains word vectors by skip-gram or CBOW. `vectors/training/torch_backend.py` has the same loss
// in torch, and "Word vectors" in docs/mathematics.md defines it.
#pragma once

#include "vectors/sampling.h"

namespace NCE_ISA {

// The settings and the weights. All threads change the weights at once, without locks.
//
// A word's input vector is the mean of its *bag* of rows in `inputs`: its own row, and those of its
// character n-grams. Its row in `contexts` is its output vector. The log-odds that a target word is
// a true one and not noise are hidden vector · contexts[target] + offsets[target].
//
// Reading and updating a whole bag is slow, so a frequent word has a *memo* of two rows: a recent
// copy of its bag's mean, and the sum of the updates that have not yet been passed on to the bag.
struct WordModel {
  i64 dim;  // Every table's rows are padded.
  i64 window;
  i64 draws_per_block;
  i64 end_id;
  bool is_cbow;
  float noise_ratio;  // the number of noise words that each true pair is weighed against
  float max_step;     // the furthest that one update may move a word's vector

  Out<float> inputs;    // [input rows, dim]
  Out<float> contexts;  // [words, dim]
  Out<float> memos;     // [memos, 2, dim]
  // For each input row, word and memo: its factor on the learning rate.
  In<float> input_rates;
  In<float> context_rates;
  In<float> memo_rates;
  // [words]: 0 for negative sampling, and ln u(w) - ln(noise_ratio · q(w)) for NCE.
  In<float> offsets;

  // The bag of the word w is bag_rows[bag_starts[w]:bag_starts[w + 1]].
  In<i32> bag_starts;
  In<i32> bag_rows;
  In<i32> memo_indices;     // [words]: each word's memo, or NONE
  In<i32> memo_periods;     // [memos]: the uses after which a memo is synchronised with its bag
  Out<i32> memo_uses_left;  // [memos]

  // Throws unless the arrays fit each other.
  void check() const;

  // Takes an SGD step for each block of `words`, with the noise from `sample_words_and_noise`.
  // Returns the summed loss of a sample of the blocks, and the total weight of their true pairs.
  std::tuple<double, double> learn(In<i32> words, In<i32> noise, float learning_rate) const;
};

}  // namespace NCE_ISA
