// All that the gate needs to know from the n-gram counts about some tokens.
#pragma once

#include "ngrams/trie.h"
#include "simd/matrix.h"

namespace NCE_ISA {

// A view of four matrices of [levels, tokens], which lie one after the other. Level k is for the
// context of a token's previous k + 1 words. If that would reach beyond the start of the line, the
// level repeats the one before it.
//
// Only the first matrix depends on the token itself. The others describe its context.
struct TokenCounts {
  static constexpr i64 NUM_MATRICES = 4;

  TokenCounts(View rows, i64 num_levels)
      : num_levels(num_levels),
        ngram_counts(rows),
        repeats(rows.from(num_levels)),
        num_successors(rows.from(2 * num_levels)),
        pruned(rows.from(3 * num_levels)) {}

  // Returns the view that starts at a later token.
  TokenCounts from(i64 token) const { return {ngram_counts.from(0, token), num_levels}; }

  void set_match(i64 level, i64 token, const NgramMatch& match) const {
    ngram_counts[level][token] = float(match.count);
    repeats[level][token] = float(match.total - match.num_successors);
    num_successors[level][token] = float(match.num_successors);
    pruned[level][token] = float(match.pruned);
  }

  void copy_from(const TokenCounts& source, i64 num_tokens) const {
    for (i64 row = 0; row < NUM_MATRICES * num_levels; ++row) {
      std::copy_n(source.ngram_counts[row], num_tokens, ngram_counts[row]);
    }
  }

  i64 num_levels;
  View ngram_counts;    // how often the token followed the context
  View repeats;         // the sum of count - 1 over the context's successors
  View num_successors;  // the distinct words that followed the context, and were not pruned
  View pruned;          // the occurrences of the context whose successors have been pruned
};

// `TokenCounts` with memory of their own, whose rows are padded.
class TokenCountBuffer : public TokenCounts {
 public:
  TokenCountBuffer(i64 num_levels, i64 max_tokens)
      : TokenCountBuffer(Matrix::with_odd_stride(NUM_MATRICES * num_levels, max_tokens),
                         num_levels) {}

 private:
  TokenCountBuffer(Matrix rows, i64 num_levels)
      : TokenCounts(rows, num_levels), storage(std::move(rows)) {}

  Matrix storage;
};

// Views an array of Python's, which is [NUM_MATRICES, levels, tokens] and is not padded.
inline TokenCounts view_token_counts(In<float> array, i64 num_levels, i64 num_tokens) {
  require(len(array) == TokenCounts::NUM_MATRICES * num_levels * num_tokens);
  return {View{const_cast<float*>(array.data()), num_tokens}, num_levels};
}

}  // namespace NCE_ISA
