#include "ngrams/count_reader.h"

namespace NCE_ISA {
namespace {

void describe_context(const NgramSummary& context, i64 level, i64 token,
                      const TokenCounts& counts) {
  counts.repeats[level][token] = context.repeats;
  counts.num_successors[level][token] = context.num_successors;
  counts.pruned[level][token] = context.pruned;
}

}  // namespace

CountReader::CountReader(const Trie& trie, const HashIndex* index)
    : num_levels(trie.order() - 1),
      trie(trie),
      index(index),
      matches((MAX_ORDER + MAX_TOKENS) * num_levels) {
  require(index == nullptr ||
          (index->order() == trie.order() && index->vocab_size() == trie.vocab_size()));
}

// Returns the length of a token's longest context. That ends at the line end before its line.
inline i64 CountReader::count_words_in_context(const i32* words) const {
  i64 length = 1;
  while (length < num_levels && words[-length] != trie.end_id) {
    ++length;
  }
  return length;
}

// Running text

// A token's look-up builds on the row of the token before. So this starts a few tokens early, from
// an empty row, which gives the first token its longest context.
const NgramMatch* CountReader::match_in_trie(const i32* words, i64 num_tokens) {
  const i64 num_earlier = count_words_in_context(words) - 1;
  std::fill_n(matches.begin(), num_levels, NgramMatch{});
  NgramMatch* rows = &matches[num_levels];
  trie.look_up(words - num_earlier, num_earlier + num_tokens, rows);
  return rows + num_earlier * num_levels;
}

void CountReader::read(const i32* words, i64 num_tokens, const TokenCounts& counts) {
  if (index != nullptr) {
    read_index(words, num_tokens, counts);
    repeat_levels_at_line_starts(words, num_tokens, counts);
    return;
  }
  const NgramMatch* rows = match_in_trie(words, num_tokens);
  for (i64 token = 0; token < num_tokens; ++token) {
    for (i64 level = 0; level < num_levels; ++level) {
      counts.set_match(level, token, rows[token * num_levels + level]);
    }
  }
}

// The n-grams that are found at one level are the contexts of the next. So each level starts one
// word later than the level before, and the last starts at the first token.
void CountReader::read_index(const i32* words, i64 num_tokens, const TokenCounts& counts) {
  // In both arrays, entry i is an n-gram that starts at `first_word[i]`.
  std::array<std::array<IndexedNgram, HashIndex::MAX_BATCH>, 2> buffers;
  IndexedNgram* contexts = buffers[0].data();
  IndexedNgram* ngrams = buffers[1].data();
  const i32* first_word = words - num_levels;
  for (i64 i = 0; i < num_levels + num_tokens - 1; ++i) {
    contexts[i] = index->find_word(first_word[i]);
    prefetch(contexts[i].summary);
  }
  const TokenCounts local_counts = counts;  // a copy, which the compiler can keep in registers
  for (i64 level = 0; level < num_levels; ++level) {
    const i64 num_earlier = num_levels - 1 - level;
    index->extend(level, contexts, words - num_earlier, num_earlier + num_tokens, ngrams);
    for (i64 token = 0; token < num_tokens; ++token) {
      describe_context(*contexts[num_earlier + token].summary, level, token, local_counts);
      local_counts.ngram_counts[level][token] = ngrams[num_earlier + token].summary->count;
    }
    std::swap(contexts, ngrams);
  }
}

// Near the start of a line, copies each token's longest real context to the levels above it.
void CountReader::repeat_levels_at_line_starts(const i32* words, i64 num_tokens,
                                               const TokenCounts& counts) const {
  const i32* end = words + num_tokens;
  const auto find_line_end = [&](const i32* start) { return std::find(start, end, trie.end_id); };
  for (const i32* line_end = find_line_end(words - num_levels); line_end != end;
       line_end = find_line_end(line_end + 1)) {
    const i64 line_start = line_end + 1 - words;
    const i64 first_uncut = min(line_start + num_levels - 1, num_tokens);
    for (i64 token = max<i64>(line_start, 0); token < first_uncut; ++token) {
      const i64 longest = token - line_start;
      for (i64 level = longest + 1; level < num_levels; ++level) {
        counts.ngram_counts[level][token] = counts.ngram_counts[longest][token];
        counts.repeats[level][token] = counts.repeats[longest][token];
        counts.num_successors[level][token] = counts.num_successors[longest][token];
        counts.pruned[level][token] = counts.pruned[longest][token];
      }
    }
  }
}

// One word at a time

inline IndexedNgram CountReader::find_in_index(const i32* words, i64 length) const {
  IndexedNgram ngram = index->find_word(words[0]);
  for (i64 level = 0; level + 1 < length; ++level) {
    ngram = index->tables[level].find_after(ngram, words[level + 1]);
  }
  return ngram;
}

void CountReader::find_contexts(const i32* words, Contexts& contexts, const TokenCounts& counts) {
  contexts.last_word = words[-1];
  const i64 longest = count_words_in_context(words);
  for (i64 level = 0; level < num_levels; ++level) {
    contexts.lengths[level] = i32(min(level + 1, longest));
  }
  if (index == nullptr) {
    read(words, 1, counts);
    // The last word's row lies just before the token's own, which `read` has left in `matches`.
    std::copy_n(&matches[(longest - 1) * num_levels], num_levels,
                contexts.last_word_matches.begin());
    return;
  }
  for (i64 level = 0; level < num_levels; ++level) {
    const i64 length = contexts.lengths[level];
    contexts.indexed[level] = find_in_index(words - length, length);
    describe_context(*contexts.indexed[level].summary, level, 0, counts);
  }
}

void CountReader::prefetch_word(const Contexts& contexts, i32 word) const {
  if (index == nullptr) {
    return;  // The trie prefetches for itself, at each step of its searches.
  }
  for (i64 level = 0; level < num_levels; ++level) {
    const IndexedNgram context = contexts.indexed[level];
    if (context.summary->num_successors > 0) {
      index->tables[contexts.lengths[level] - 1].start_search(context.place, word);
    }
  }
}

void CountReader::count_word(const Contexts& contexts, i32 word, View ngram_counts) {
  if (index == nullptr) {
    const std::array<i32, 2> words{contexts.last_word, word};
    std::copy_n(contexts.last_word_matches.begin(), num_levels, matches.begin());
    NgramMatch* row = &matches[num_levels];
    trie.look_up(&words[1], 1, row);
    for (i64 level = 0; level < num_levels; ++level) {
      fill(ngram_counts[level], 1, float(row[level].count));
    }
    return;
  }
  for (i64 level = 0; level < num_levels; ++level) {
    const HashTable& table = index->tables[contexts.lengths[level] - 1];
    fill(ngram_counts[level], 1, table.find_after(contexts.indexed[level], word).summary->count);
  }
}

}  // namespace NCE_ISA
