// Counts of n-grams as a trie of packed columns, at under four bytes for each n-gram.
//
// Level k holds the n-grams of k + 1 words in dictionary order, so the words that follow a context
// lie side by side in the next level. Level 0 has every word of the vocabulary, at its id.
#pragma once

#include <array>
#include <tuple>

#include "common.h"

namespace NCE_ISA {

constexpr i64 MAX_ORDER = 8;
constexpr i64 BLOCK = 64;  // numbers in a block of a column

inline i64 read_bits(const i64* bits, i64 width, i64 index) {
  const i64 at = index * width;
  return i64(eight_bytes(reinterpret_cast<const u8*>(bits) + (at >> 3)) >> (at & 7) &
             ((u64{1} << width) - 1));
}
inline void prefetch_bits(const i64* bits, i64 width, i64 index) {
  prefetch(reinterpret_cast<const u8*>(bits) + (index * width >> 3));
}

// Whole numbers below 2³², in as few bits as still let any one be read at once. Each block has a
// head, which holds its least number and where its bits start, and keeps only the differences from
// that number. A block of width w takes w words, so its width is the distance to the next start.
struct Column {
  const i64 *heads, *bits;

  i64 start(i64 block) const { return heads[block] & 0xFFFFFFFF; }
  i64 operator[](i64 index) const {
    const i64 block = index >> 6, first = start(block);
    return i64(u64(heads[block]) >> 32) +
           read_bits(bits + first, start(block + 1) - first, index & 63);
  }
  void prefetch_head(i64 index) const { prefetch(heads + (index >> 6)); }
  void prefetch_number(i64 index) const {
    const i64 block = index >> 6, first = start(block);
    prefetch_bits(bits + first, start(block + 1) - first, index & 63);
  }
};

struct Level {
  i64 size, before;  // its n-grams, and those of the levels above
  i64 width;         // of a word, in bits
  const i64* words;  // each n-gram's last
  Column firsts;     // where its followers start in the next level
  Column sums;       // of the counts so far. Below level 0 each goes in less one, as most are 1

  i64 word(i64 node) const { return read_bits(words, width, node); }
  i64 total(i64 first, i64 end) const {
    return sums[end] - sums[first] + (before ? end - first : 0);
  }
  i64 count(i64 node) const { return total(node, node + 1); }
  // The first node from `low` on whose word is no lower.
  i64 search(i64 low, i64 high, i64 wanted) const;
};

// What the counts say of a token after one length of context. `ngrams/counts.py` has the meanings.
struct Matches {
  i64 times, total, kinds, pruned, length, context, ngram;
};

// A look-up stays within bounds whatever the columns hold. All else needs them to be `is_sound`.
class Trie {
 public:
  // `columns` has, for each level, the heads and the bits of its words, firsts and sums. It
  // `is_whole` if every context's count is the total of its followers', which saves reading that.
  Trie(In<i64> sizes, const vector<In<i64>>& columns, bool is_whole, i64 end_id);

  i64 order() const { return len(levels); }
  i64 size() const { return levels.back().before + levels.back().size; }

  // Fills [count, order - 1] for the tokens after `ids[-1]`. That one must be the end of a line, or
  // have its own row just before. Their searches take turns, so that the waits for memory overlap.
  // A context of several words is passed over if it was counted less than `least` times.
  void look_up(const i32* ids, i64 count, Matches* found, i64 least = 0) const;
  // Asks for the memory that a look-up of the word will begin with.
  void expect(i64 level, i64 node, i64 word) const;
  vector<i64> look_up_text(In<i32> ids) const;
  // Calls `visit` with each word that follows, and its count.
  template <class Visit> void for_followers(i64 context, Visit visit) const {
    require(context >= 0 && context < levels.back().before);
    const Level* own = levels.data();
    while (context >= own[1].before) ++own;
    const Level below = own[1];
    const i64 first = min(own->firsts[context - own->before], below.size),
              last_word = levels[0].size - 1;
    const i64 end = std::clamp(own->firsts[context - own->before + 1], first, below.size);
    for (i64 node = first, sum = below.sums[first]; node < end; ++node) {
      const i64 before = std::exchange(sum, below.sums[node + 1]);
      visit(min(below.word(node), last_word), sum - before + 1);
    }
  }
  vector<i64> followers(i64 context) const;  // their words, and then their counts
  // For [order, n-grams] words: the number of each, and then the counts, or zeros.
  vector<i64> find(In<i32> words) const;
  bool is_sound() const;

  vector<Level> levels;
  i64 end_id;
  bool is_whole;

 private:
  struct Query;
  void search(Out<Query> queries) const;
  void answer(Query* queries, i64 count) const;
};

// Gives the n-grams of up to `order` words in dictionary order. With `grades`, it passes over those
// below `least`, and whatever extends them.
class TrieWalk {
 public:
  TrieWalk(const Trie& trie, i64 order, In<uint16_t> grades, i64 least);
  std::tuple<vector<i32>, vector<i64>> next(i64 most);  // [n-grams, order] words, and counts

 private:
  const Trie& trie;
  In<uint16_t> grades;
  i64 order, least, level = 0;
  std::array<i64, MAX_ORDER> nodes{}, ends{};
  std::array<i32, MAX_ORDER> path{};
};

// Packs n-grams that come in dictionary order. With `counts_prefixes`, an n-gram's count is added
// to those of its prefixes too, which then need not be listed.
class TrieBuilder {
 public:
  TrieBuilder(i64 order, i64 size, bool counts_prefixes);
  void add(In<i32> words, In<i64> counts);  // [order, n-grams]
  vector<i64> finish();                     // the levels' sizes
  vector<i64> take(i64 column);             // what has been packed since the last call

 private:
  struct Packer {
    i64 fixed_width = 0, start = 0, waiting = 0;
    std::array<i64, BLOCK> block{};
    std::array<vector<i64>, 2> packed;  // heads and bits
    void add(i64 number);
    void finish();
  };
  i64 order;
  bool counts_prefixes;
  vector<std::array<Packer, 3>> packers;
  vector<i64> root_followers, root_counts;
  std::array<i64, MAX_ORDER + 1> sizes{}, sums{}, last{};
};

// What each n-gram is worth, by Stolcke's criterion under absolute discounting: the likelihood that
// new text would lose without it. A context is worth as much as its best extension.
vector<uint16_t> grade(const Trie& trie);
// Sets the grade of each n-gram to 0 if it was counted once, or if that of its last word is 0.
void grade_singles(const Trie& trie, Out<uint16_t> grades);

}  // namespace NCE_ISA
