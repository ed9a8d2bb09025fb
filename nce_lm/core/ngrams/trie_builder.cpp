#include "ngrams/trie_builder.h"

namespace NCE_ISA {

TrieBuilder::TrieBuilder(i64 order, i64 vocab_size, bool adds_to_prefixes)
    : order(order), vocab_size(vocab_size), adds_to_prefixes(adds_to_prefixes) {
  require(order >= 2 && order <= MAX_ORDER && vocab_size > 0);
  levels.assign(order, {.words = ColumnPacker(bits_per_word(vocab_size)),
                        .successor_starts = ColumnPacker(),
                        .count_sums = ColumnPacker()});
  levels[0].size = vocab_size;
  unigram_successors.resize(vocab_size);
  unigram_counts.resize(vocab_size);
}

// Appends the running totals at which the level's next node starts, which also end its last node.
inline void TrieBuilder::append_bounds(i64 level) {
  LevelBuilder& current = levels[level];
  current.successor_starts.add(level + 1 < order ? levels[level + 1].size : 0);
  current.count_sums.add(current.total_count - current.size);  // the sum of count - 1
}

void TrieBuilder::add(In<i32> words, In<i64> counts) {
  const i64 num_ngrams = len(counts);
  require(len(words) == order * num_ngrams);
  require_within(words, NONE, vocab_size);
  const i64 num_levels = order;  // a local copy, which the compiler can keep in a register
  for (i64 index = 0; index < num_ngrams; ++index) {
    // A prefix needs a new node from the first word at which it differs from the last n-gram.
    bool is_new_prefix = false;
    for (i64 level = 0; level < num_levels; ++level) {
      LevelBuilder& current = levels[level];
      const i64 word = words[level * num_ngrams + index];
      is_new_prefix |= word != current.latest_word;
      current.latest_word = word;
      if (word == NONE) {
        break;
      }
      if (is_new_prefix && level > 0) {
        current.words.add(word);
        append_bounds(level);
        ++current.size;
        if (level == 1) {
          ++unigram_successors[levels[0].latest_word];
        }
      }
      const bool takes_count = adds_to_prefixes || level + 1 == num_levels ||
                               words[(level + 1) * num_ngrams + index] == NONE;
      if (takes_count) {
        i64& total = level == 0 ? unigram_counts[word] : current.total_count;
        total += counts[index];
      }
    }
  }
}

vector<i64> TrieBuilder::finish() {
  LevelBuilder& unigrams = levels[0];
  i64 num_successors = 0;
  i64 total_count = 0;
  unigrams.successor_starts.add(0);
  unigrams.count_sums.add(0);
  for (i64 word = 0; word < vocab_size; ++word) {
    num_successors += unigram_successors[word];
    total_count += unigram_counts[word];
    unigrams.successor_starts.add(num_successors);
    unigrams.count_sums.add(total_count);
  }
  for (i64 level = 1; level < order; ++level) {
    levels[level].words.add(0);  // A search in an empty range may read the node after the last.
    append_bounds(level);
  }

  vector<i64> sizes;
  for (LevelBuilder& level : levels) {
    level.words.finish();
    level.successor_starts.finish();
    level.count_sums.finish();
    sizes.push_back(level.size);
  }
  return sizes;
}

vector<i64> TrieBuilder::take_array(i64 index) {
  LevelBuilder& level = levels.at(index / ARRAYS_PER_LEVEL);
  const std::array<vector<i64>*, ARRAYS_PER_LEVEL> arrays{&level.words.headers,
                                                          &level.words.payload,
                                                          &level.successor_starts.headers,
                                                          &level.successor_starts.payload,
                                                          &level.count_sums.headers,
                                                          &level.count_sums.payload};
  return std::exchange(*arrays.at(index % ARRAYS_PER_LEVEL), {});
}

}  // namespace NCE_ISA
