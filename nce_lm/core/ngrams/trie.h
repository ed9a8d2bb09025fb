// Counts of n-grams, stored as a trie of packed columns at under four bytes for each n-gram.
//
// Level k holds the n-grams of k + 1 words in dictionary order, so the *successors* of a context,
// which are the n-grams that extend it by one word, lie side by side in the next level. Level 0 has
// every word of the vocabulary, at its id. A *node* is an n-gram's index within its level, and an
// *n-gram id* is its index among all the levels, laid end to end.
#pragma once

#include <tuple>

#include "ngrams/packed_column.h"

namespace NCE_ISA {

constexpr i64 MAX_ORDER = 8;

// A level is stored as these six arrays. The words have a fixed width, so their headers are unused.
enum LevelArray : u8 {
  WORD_HEADERS,
  WORD_PAYLOAD,
  SUCCESSOR_HEADERS,
  SUCCESSOR_PAYLOAD,
  COUNT_HEADERS,
  COUNT_PAYLOAD,
  ARRAYS_PER_LEVEL
};

// Returns the bits that a word takes in the trie.
inline i64 bits_per_word(i64 vocab_size) {
  return i64(std::bit_width(u64(max<i64>(vocab_size - 1, 1))));
}

struct TrieLevel {
  i64 size;
  i64 first_id;  // the n-gram id of node 0
  i64 word_bits;
  const i64* words;  // the last word of each n-gram, packed; unused in level 0
  // Both columns have size + 1 entries. A node's successors are the nodes of the next level from
  // successor_starts[node] up to successor_starts[node + 1].
  PackedColumn successor_starts;
  // The sum of the counts before each node. Beyond level 0, where no count is 0 and most are 1, it
  // is the sum of count - 1, which packs better.
  PackedColumn count_sums;

  bool is_unigram_level() const { return first_id == 0; }
  i64 word(i64 node) const { return read_packed(words, word_bits, node); }
  i64 count(i64 node) const { return total_count(node, node + 1); }
  i64 total_count(i64 first_node, i64 end_node) const {
    const i64 omitted = is_unigram_level() ? 0 : end_node - first_node;
    return count_sums[end_node] - count_sums[first_node] + omitted;
  }

  // Returns the first node in the range whose word is at least `wanted`, or else `end_node`.
  i64 lower_bound(i64 first_node, i64 end_node, i64 wanted) const {
    while (first_node < end_node) {
      const i64 middle = (first_node + end_node) / 2;
      if (word(middle) < wanted) {
        first_node = middle + 1;
      } else {
        end_node = middle;
      }
    }
    return first_node;
  }
};

// What the counts say about one token after one context. Python sees it as seven int64s.
//
// A token has a *row* of order - 1 matches, whose entry k is for the context of its previous k + 1
// words. A context never reaches beyond the line end that precedes its line. If it would, the entry
// repeats the one before it.
struct NgramMatch {
  i64 count = 0;           // how often the token followed the context
  i64 total = 0;           // the sum of the counts of the context's successors
  i64 num_successors = 0;  // distinct words that followed the context
  i64 pruned = 0;          // occurrences of the context whose successors have been pruned
  i64 context_length = 0;  // in words
  i64 context = NONE;      // the context's n-gram id, or NONE if the trie lacks it
  i64 ngram = NONE;        // the same for the context followed by the token
};
constexpr i64 MATCH_FIELDS = sizeof(NgramMatch) / sizeof(i64);

// A read-only view of the stored arrays, which threads may share.
//
// A stored file is not trusted. Look-ups stay within bounds whatever the columns hold, but anything
// that walks the whole trie must check `is_valid` first.
class Trie {
 public:
  // `arrays` has ARRAYS_PER_LEVEL arrays for each level. `is_unpruned` promises that every
  // context's count is the total of its successors' counts, which saves reading that total. It is
  // always safe to pass false.
  Trie(In<i64> level_sizes, const vector<In<i64>>& arrays, bool is_unpruned, i64 end_id);

  i64 order() const { return len(levels); }
  i64 vocab_size() const { return levels[0].size; }
  // Unlike Python's `Trie.num_ngrams`, this includes the single words.
  i64 num_ngrams() const { return levels.back().first_id + levels.back().size; }

  // Fills `matches`, which is [num_tokens, order - 1], for the tokens of running text at `ids`.
  //
  // It also reads the token before, `ids[-1]`, and that token's row, which lies just before
  // `matches`. The row is ignored if that token is a line end. A context of several words whose
  // count is below `min_context_count` is treated as missing.
  void look_up(const i32* ids, i64 num_tokens, NgramMatch* matches,
               i64 min_context_count = 0) const;

  // Returns [1 + tokens, order - 1] matches for a text that starts a line. The first row is unused.
  vector<i64> look_up_text(In<i32> ids) const;

  // These two serve to draw a word that follows a match's context, which must have successors.
  // Its successors are laid end to end, and they return the word at that position. In the first
  // each has a length of 1, and in the second of its count - 1.
  i32 successor_at(const NgramMatch& match, double position) const;
  i32 successor_at_repeat(const NgramMatch& match, double position) const;

  // Calls `visit(word, count)` for each successor of the context with that n-gram id.
  template <class Visit> void for_each_successor(i64 context, Visit visit) const;

  // Returns [2, successors]: the words that follow a context, and their counts.
  vector<i64> list_successors(i64 context) const;

  // `words` is [order, n-grams], with NONE after the end of a short n-gram. Returns [2, n-grams]:
  // their n-gram ids and their counts. Both are 0 for an n-gram that the trie lacks.
  vector<i64> find_ngrams(In<i32> words) const;

  // Whether every n-gram has exactly one context and a positive count, and whether the words of a
  // context's successors are in the vocabulary and in rising order.
  bool is_valid() const;

  // Calls `visit(context, first, end)` for each node of level - 1, with its successors' range.
  template <class Visit> void for_each_context(i64 level, Visit visit) const;

  vector<TrieLevel> levels;
  i64 end_id;
  bool is_unpruned;

 private:
  struct Query;
  // The nodes of a context's successors.
  struct SuccessorRange {
    const TrieLevel& level;
    i64 first;
    i64 end;
  };
  SuccessorRange find_successors(i64 context) const;
  void look_up_batch(const i32* ids, i64 num_tokens, NgramMatch* matches,
                     i64 min_context_count) const;
  void answer_queries(Out<Query> queries) const;
  void read_successor_ranges(Out<Query> queries) const;
  void search_successors(Out<Query> queries) const;
  void read_counts(Out<Query> queries) const;
  i64 find_successor(i64 level, i64 node, i64 word) const;
};

template <class Visit> void Trie::for_each_successor(i64 context, Visit visit) const {
  const auto [level, first, end] = find_successors(context);
  const TrieLevel children = level;  // a copy, which `visit` cannot change
  const i64 max_word = vocab_size() - 1;
  i64 sum_before = children.count_sums[first];
  for (i64 node = first; node < end; ++node) {
    const i64 sum_after = children.count_sums[node + 1];
    visit(min(children.word(node), max_word), sum_after - sum_before + 1);
    sum_before = sum_after;
  }
}

template <class Visit> void Trie::for_each_context(i64 level, Visit visit) const {
  constexpr i64 SIGNAL_PERIOD = 1 << 12;
  const TrieLevel& contexts = levels[level - 1];
  i64 first = contexts.successor_starts[0];
  for (i64 context = 0; context < contexts.size; ++context) {
    if (context % SIGNAL_PERIOD == SIGNAL_PERIOD - 1) {
      check_signals();
    }
    const i64 end = contexts.successor_starts[context + 1];
    visit(context, first, end);
    first = end;
  }
}

// Lists a trie's n-grams of up to `order` words in dictionary order, by a depth-first walk.
//
// `grades` is empty, or has a number for each n-gram id. An n-gram whose grade is below `min_grade`
// is skipped, along with everything that extends it.
class TrieWalk {
 public:
  TrieWalk(const Trie& trie, i64 order, In<u16> grades, i64 min_grade);

  // Returns the next n-grams as [n-grams, order] words, padded with NONE, and their counts. Both
  // are empty once the walk has ended.
  std::tuple<vector<i32>, vector<i64>> next(i64 max_ngrams);

 private:
  const Trie& trie;
  In<u16> grades;
  i64 order;
  i64 min_grade;
  i64 level = 0;
  // For each level down to the current one: the range of nodes still to visit, and the latest word.
  std::array<i64, MAX_ORDER> next_nodes{};
  std::array<i64, MAX_ORDER> end_nodes{};
  std::array<i32, MAX_ORDER> path{};
};

}  // namespace NCE_ISA
