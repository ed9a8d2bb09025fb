#include "ngrams/level_packer.h"

namespace NCE_ISA {

LevelPacker::LevelPacker(i64 level, i64 order, i64 vocab_size, bool adds_to_prefixes)
    : level(level),
      order(order),
      vocab_size(vocab_size),
      adds_to_prefixes(adds_to_prefixes),
      node_words(bits_per_word(vocab_size)) {
  require(order >= 2 && order <= MAX_ORDER && level >= 0 && level < order && vocab_size > 0);
  latest_ngram.assign(order, NONE);
}

// Sets the flag of each n-gram whose word in this row differs from that of the n-gram before it.
inline void LevelPacker::flag_differences(In<i32> row_words, i64 row, Out<u8> differs) {
  differs[0] |= u8(row_words[0] != latest_ngram[row]);
  for (i64 i = 1; i < len(row_words); ++i) {
    differs[i] |= u8(row_words[i] != row_words[i - 1]);
  }
  latest_ngram[row] = row_words.back();
}

inline void LevelPacker::append_bounds(RunningTotals start) {
  successor_starts.add(start.successors);
  // A longer n-gram has a count of at least 1, so its level stores the sums of count - 1.
  count_sums.add(level == 0 ? start.count : start.count - num_nodes);
}

inline void LevelPacker::append_node(i32 word, RunningTotals start) {
  if (level > 0) {
    node_words.add(word);
    append_bounds(start);
    ++num_nodes;
    return;
  }
  // Level 0 has a node for every word, even for those that no n-gram starts with.
  for (; num_nodes <= word; ++num_nodes) {
    append_bounds(start);
  }
}

void LevelPacker::add(In<i32> words, In<i64> counts) {
  const i64 num_ngrams = len(counts);
  require(len(words) == order * num_ngrams);
  if (num_ngrams == 0) {
    return;
  }
  const auto words_of_row = [&](i64 row) { return words.subspan(row * num_ngrams, num_ngrams); };
  const In<i32> last_words = words_of_row(level);
  require_within(last_words, NONE, vocab_size);

  // A prefix needs a new node if it differs from that of the n-gram before.
  vector<u8> prefix_differs(num_ngrams);
  for (i64 row = 0; row <= level; ++row) {
    flag_differences(words_of_row(row), row, prefix_differs);
  }
  vector<u8> successor_differs = prefix_differs;
  const bool is_top_level = level + 1 == order;
  const vector<i32> no_words(is_top_level ? num_ngrams : 0, NONE);
  const In<i32> next_words = is_top_level ? In<i32>(no_words) : words_of_row(level + 1);
  if (!is_top_level) {
    flag_differences(next_words, level + 1, successor_differs);
  }

  // Each n-gram of a block is noted as a new node, and the next overwrites it unless it is one.
  // That needs no branch, which the processor could not predict.
  constexpr i64 BLOCK_SIZE = 256;
  std::array<i32, BLOCK_SIZE> new_words;
  std::array<RunningTotals, BLOCK_SIZE> new_starts;
  RunningTotals running = totals;
  for (i64 first = 0; first < num_ngrams; first += BLOCK_SIZE) {
    i64 num_new = 0;
    for (i64 i = first; i < min(first + BLOCK_SIZE, num_ngrams); ++i) {
      const bool has_prefix = last_words[i] != NONE;
      const bool is_longer = next_words[i] != NONE;
      new_words[num_new] = last_words[i];
      new_starts[num_new] = running;
      num_new += prefix_differs[i] & i64{has_prefix};
      running.successors += successor_differs[i] & i64{is_longer};
      const bool takes_count = adds_to_prefixes ? has_prefix : has_prefix != is_longer;
      running.count += counts[i] & mask_if(takes_count);
    }
    for (i64 i = 0; i < num_new; ++i) {
      append_node(new_words[i], new_starts[i]);
    }
  }
  totals = running;
}

i64 LevelPacker::finish() {
  if (level == 0) {
    append_node(i32(vocab_size - 1), totals);
  } else {
    node_words.add(0);  // A search in an empty range may read the node after the last.
  }
  append_bounds(totals);
  node_words.finish();
  successor_starts.finish();
  count_sums.finish();
  return num_nodes;
}

vector<i64> LevelPacker::take_array(i64 index) {
  const std::array<vector<i64>*, ARRAYS_PER_LEVEL> arrays{
      &node_words.headers,       &node_words.payload, &successor_starts.headers,
      &successor_starts.payload, &count_sums.headers, &count_sums.payload};
  return std::exchange(*arrays.at(index), {});
}

}  // namespace NCE_ISA
