// Learns the merges of a byte-pair encoding from clean text.
#pragma once

#include <tuple>

#include "text/bpe.h"

namespace NCE_ISA {

// Returns at most `max_tokens` tokens, and their merges, as the two lists that `BpeModel` takes.
//
// The first tokens are ▁, which stands for a space, and the characters that occur `min_count`
// times. Each later one merges the commonest pair of neighbouring tokens, while that pair occurs
// `min_count` times. A pre-token, a character or a pair that only one line has counts as occurring
// once, however often that line repeats it.
std::tuple<vector<u8>, vector<u8>> learn_bpe(const PreTokenizer& pre_tokenizer, In<u8> text,
                                             i64 max_tokens, i64 min_count);

}  // namespace NCE_ISA
