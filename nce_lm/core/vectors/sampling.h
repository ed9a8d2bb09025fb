// The random part of training word vectors: subsampling frequent words, and drawing noise.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Word vectors learn from blocks of this many consecutive words, which share their noise.
constexpr i64 BLOCK_WORDS = 48;

// Returns the words of some spans of the corpus that survive subsampling, with a line end after
// each span, and [blocks, draws_per_block] noise words for them.
//
// `spans` is [spans, 2] start and end positions. `keep_probs` has each word's probability of being
// kept, times 2³⁰. The last two arrays are an alias table for the noise: a uniform point in
// [i, i + 1) gives the word i if it is below thresholds[i], and otherwise aliases[i].
std::tuple<vector<i32>, vector<i32>> sample_words_and_noise(In<i32> corpus, In<i64> spans, i64 seed,
                                                            i64 end_id, i64 draws_per_block,
                                                            In<i32> keep_probs,
                                                            In<double> thresholds, In<i32> aliases);

}  // namespace NCE_ISA
