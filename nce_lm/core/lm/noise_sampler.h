// The noise distribution q of the language model's trainer. `nce/noise.py` has the same in torch.
//
//   q(w | v) = mass(v, w) + (1 - Σ_x mass(v, x)) · base(w)
//
// Here v is the previous word. Only bigram noise has any masses, so otherwise q is just the base.
#pragma once

#include "common.h"

namespace NCE_ISA {

// The arrays belong to Python, and threads may share them.
struct NoiseSampler {
  // The base distribution, with its alias table (see `nce/alias.py`). All three are [vocabulary].
  In<float> base_probs;
  In<float> keep_probs;
  In<i32> aliases;
  // The bigrams that have a mass, in dictionary order. Those that start with the word v have the
  // indices from first_bigrams[v] up to first_bigrams[v + 1]. Without bigrams, all three are empty.
  In<i64> first_bigrams;     // [vocabulary + 1]
  In<i32> second_words;      // [bigrams]
  In<double> masses_before;  // [bigrams + 1]: the sum of the masses of all the earlier bigrams

  // Throws unless the arrays fit each other.
  void check() const;

  // Fills `words` with independent draws from q(w | previous_word). Each draw is a hash of a
  // counter, and the first uses `first_counter`. So any thread can make any draw of a step.
  void draw(u64 first_counter, i64 previous_word, Out<i32> words) const;

  // Writes q(w | previous_word) for each of the words.
  void compute_probs(i64 previous_word, In<i32> words, float* probs) const;
};

}  // namespace NCE_ISA
