// Byte-pair encoding: learning the merges, and cutting clean text by them as `tokenizers` does.
#pragma once

#include "text.h"

namespace NCE_ISA {

// Cuts a word into the *units* that no merge crosses. A unit is a run of one class of characters:
// the first that its first character has a bit for. The space before a word is in its first unit.
struct Units {
  const Characters& classes;
  i64 longest;            // run, in characters
  i64 longest_number;     // run of the second class
  bool has_contractions;  // as GPT-2's 's, 'll and so on

  i64 size_of_first(Text word, bool has_space) const;
};

// It is only read, so threads share it.
class Bpe {
 public:
  // A token's id is its place among the `tokens`, and a line's end has the next. `merges` has two
  // tokens for each, from the first to be made. If it is not `by_bytes`, a character is a token if
  // there is one.
  Bpe(const Units& units, In<u8> tokens, In<u8> merges, In<i32> byte_ids, bool by_bytes,
      bool opens_with_space);

 private:
  friend class Encoder;
  struct Merge {
    u64 pair = UINT64_MAX;
    uint32_t rank = UINT32_MAX;
    i32 token = 0;
  };
  u64 slot_of(i32 left, i32 right) const;  // its own, or an empty one

  Units units;
  WordTable tokens;
  vector<Merge> merges;
  vector<i32> byte_ids, alphabet;
  bool opens_with_space;
};

// One thread's. Nearly every word has come before, so it keeps the ids of the latest.
class Encoder {
 public:
  explicit Encoder(const Bpe& bpe) : bpe(bpe) {}
  vector<i32> encode(In<u8> text);
  i64 cached_words() const { return cache.size(); }

 private:
  void encode_word(Text word, bool has_space, vector<i32>& ids);
  void merge(vector<i32>& ids);
  void recall_all(In<i64> numbers, vector<i32>& ids);
  void recall(i64 number, vector<i32>& ids) {
    for (i64 at = cached_starts[number]; at < cached_starts[number + 1]; ++at)
      ids.push_back(cached_ids[at]);
  }

  const Bpe& bpe;
  WordTable cache;
  vector<i32> cached_ids, cached_starts{0};
  struct Symbol {
    i32 token, before, after, merged;
  };
  vector<Symbol> symbols;
  vector<u64> tree;
};

// At most `size` tokens, and then their merges, as `Bpe` takes them. The first are the characters
// that come `least` times, and ▁ for a space. A unit, a character or a pair that only one line has
// counts once.
std::tuple<vector<u8>, vector<u8>> learn_bpe(const Units& units, In<u8> text, i64 size, i64 least);

}  // namespace NCE_ISA
