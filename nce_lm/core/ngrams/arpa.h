// Prints n-grams in the ARPA format.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns a line for each n-gram: its log-probability, its words and its back-off weight, with tabs
// between the three. A back-off weight that is NaN is left out.
//
// `ngrams` is [length, n-grams] word ids. The word w is spellings[offsets[w]:offsets[w + 1]], which
// includes a space after it.
vector<u8> format_arpa_rows(In<i32> ngrams, In<double> log_probs, In<double> backoffs,
                            In<u8> spellings, In<i64> offsets);

}  // namespace NCE_ISA
