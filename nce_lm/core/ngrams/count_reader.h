// Looks up the n-grams of tokens, in the hash index if there is one and otherwise in the trie. Both
// give exactly the same counts.
#pragma once

#include "ngrams/hash_index.h"
#include "ngrams/token_counts.h"

namespace NCE_ISA {

// Serves one thread. Wherever it is given `words`, it also reads the order - 1 words before them.
class CountReader {
 public:
  static constexpr i64 MAX_TOKENS = HashIndex::MAX_BATCH - MAX_ORDER;  // in one call of `read`

  // Where one history's contexts are stored, so that many words can be looked up after it.
  struct Contexts {
    i32 last_word;
    std::array<i32, MAX_ORDER> lengths;           // in words, which the start of a line may cut
    std::array<IndexedNgram, MAX_ORDER> indexed;  // if the index is used
    std::array<NgramMatch, MAX_ORDER> last_word_matches;  // if the trie is used
  };

  // `index` may be null.
  CountReader(const Trie& trie, const HashIndex* index);

  // Fills the counts of some consecutive tokens.
  void read(const i32* words, i64 num_tokens, const TokenCounts& counts);

  // Returns the same tokens' [tokens, levels] matches in the trie, which last until the next call.
  const NgramMatch* match_in_trie(const i32* words, i64 num_tokens);

  // Finds the contexts of whichever token comes at `words`, and describes them in the first column
  // of `counts`.
  void find_contexts(const i32* words, Contexts& contexts, const TokenCounts& counts);

  // Starts to load what `count_word` will read.
  void prefetch_word(const Contexts& contexts, i32 word) const;

  // Writes how often the word followed each context to the first column of `ngram_counts`.
  void count_word(const Contexts& contexts, i32 word, View ngram_counts);

  const i64 num_levels;

 private:
  i64 count_words_in_context(const i32* words) const;
  void read_index(const i32* words, i64 num_tokens, const TokenCounts& counts);
  void repeat_levels_at_line_starts(const i32* words, i64 num_tokens,
                                    const TokenCounts& counts) const;
  IndexedNgram find_in_index(const i32* words, i64 length) const;

  const Trie& trie;
  const HashIndex* index;
  vector<NgramMatch> matches;
};

}  // namespace NCE_ISA
