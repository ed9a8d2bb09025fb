// Encodes clean text by byte-pair encoding, with the same result as the `tokenizers` library.
#pragma once

#include "text/word_table.h"

namespace NCE_ISA {

// Splits a word into *pre-tokens*, which no merge may cross.
//
// A character's class is a set of bits: 1 for letters, 2 for digits and 4 for the rest. A pre-token
// is a run of characters that all have the lowest bit of its first character. The space before a
// word belongs to the word's first pre-token.
struct PreTokenizer {
  const CharacterClasses& classes;
  i64 max_run;               // in characters
  i64 max_digit_run;         // the same for digits
  bool splits_contractions;  // as GPT-2 does with 's, 'll and so on

  // Returns the size in bytes of the first pre-token of `text`, which is a word or the rest of one.
  i64 measure_first(Text text, bool follows_space) const;
};

// A tokenizer's vocabulary and merges. It is only read, so threads share it.
class BpeModel {
 public:
  // `token_list` has the tokens in the order of their ids, with spaces between them. A line end
  // gets the next id after those. `merge_list` has the two tokens of each merge in the same way, in
  // order of priority. `byte_ids` has the token for each of the 256 bytes.
  //
  // If it `is_byte_level`, merging starts from bytes. Otherwise it starts from characters, and only
  // a character that is not a token falls back to its bytes. If it `adds_prefix_space`, a line's
  // first word is treated as if a space came before it.
  BpeModel(const PreTokenizer& pre_tokenizer, In<u8> token_list, In<u8> merge_list,
           In<i32> byte_ids, bool is_byte_level, bool adds_prefix_space);

 private:
  friend class BpeEncoder;
  static constexpr u64 NO_PAIR = UINT64_MAX;
  static constexpr u32 NO_MERGE = UINT32_MAX;

  // A slot of the hash table of merges. The defaults make an empty one.
  struct Merge {
    u64 pair = NO_PAIR;       // the left token in the high half, and the right in the low half
    u32 priority = NO_MERGE;  // The lowest is applied first.
    i32 result = 0;
  };
  u64 find_slot(i32 left, i32 right) const;

  PreTokenizer pre_tokenizer;
  WordTable tokens;
  vector<Merge> merges;
  vector<i32> byte_ids;
  vector<i32> character_ids;  // by code point, with NONE for a character that is not a token
  bool adds_prefix_space;
};

// Encodes text in one thread. Nearly every word has come before, so it caches words' token ids.
class BpeEncoder {
 public:
  explicit BpeEncoder(const BpeModel& model) : model(model) {}

  vector<i32> encode(In<u8> text);
  i64 num_cached_words() const { return cached_words.size(); }

 private:
  // A token of the pre-token that is being merged, as a node of a doubly linked list.
  struct Symbol {
    i32 token;
    i32 previous;      // or NONE
    i32 next;          // or the number of symbols
    i32 merged_token;  // what it would become by merging with the next
  };

  bool follows_space(const HashedWord& word) const;
  void encode_batch(In<HashedWord> words, vector<i32>& ids);
  i64 find_or_cache(const HashedWord& word);
  void append_cached(i64 cache_index, vector<i32>& ids) const;
  void append_all_cached(vector<i32>& ids);
  void encode_word(Text word, bool has_space, vector<i32>& ids);
  void split_into_symbols(Text pre_token, bool has_space);
  void merge_symbols(vector<i32>& ids);

  const BpeModel& model;

  // The cache holds only words that follow a space. The ids of its word i are
  // cached_ids[cached_offsets[i]:cached_offsets[i + 1]].
  WordTable cached_words;
  vector<i32> cached_ids;
  vector<i32> cached_offsets{0};

  // Workspace.
  vector<i64> cache_indices;  // of the current batch's words, or NONE
  vector<Symbol> symbols;
  vector<u64> tournament;
};

}  // namespace NCE_ISA
