// Finds a network's probabilities of the words that a back-off model lists after its contexts.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns, for each of `words`, the mean over its context's histories t of
//
//     exp(hidden[t] · vectors[word] + offsets[word] - log_zs[t])
//
// Each term is kept within 2^-60 and 1. The context c has the words from starts[c] up to
// starts[c + 1]. `hidden` is [contexts, histories, dim], `log_zs` is [contexts, histories], and
// `vectors` is [vocabulary, dim].
vector<float> compute_mean_word_probs(In<float> hidden, In<float> log_zs, In<i64> starts,
                                      In<i32> words, In<float> vectors, In<float> offsets);

}  // namespace NCE_ISA
