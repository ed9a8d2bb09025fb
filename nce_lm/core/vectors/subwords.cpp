#include "vectors/subwords.h"

#include "text/characters.h"
#include "text/fnv.h"

namespace NCE_ISA {
namespace {

// The constants of 64-bit FNV-1a. Stored models depend on them.
constexpr u64 KEY_BASIS = 0xCBF29CE484222325;
constexpr u64 KEY_PRIME = 0x100000001B3;

u64 extend_key(u64 key, Text character) {
  return (key ^ u64(decode_first(character).code)) * KEY_PRIME;
}

u64 extend_fasttext_hash(u64 hash, Text character) {
  for (const char byte : character) {
    hash = extend_fnv(u32(hash), byte);
  }
  return hash;
}

// Moves `count` characters from the start of the text into `characters`, which is cleared first.
void take_characters(Text& text, i64 count, vector<Text>& characters) {
  characters.clear();
  while (len(characters) < count) {
    require(!text.empty());
    characters.push_back(text.substr(0, decode_first(text).size));
    text.remove_prefix(characters.back().size());
  }
}

}  // namespace

std::tuple<vector<i64>, vector<u64>> hash_ngrams(In<u8> text, In<i64> word_lengths, i64 min_length,
                                                 i64 max_length, bool as_fasttext) {
  const auto extend = as_fasttext ? extend_fasttext_hash : extend_key;
  vector<i64> ngram_words;
  vector<u64> ngram_hashes;
  Text unread = as_text(text);
  vector<Text> characters;
  vector<u64> hashes;  // of the n-grams of the latest length, by where they start
  for (i64 word = 0; word < len(word_lengths); ++word) {
    take_characters(unread, word_lengths[word], characters);
    hashes.assign(len(characters), as_fasttext ? FNV_BASIS : KEY_BASIS);
    for (i64 length = 1; length <= min(max_length, len(characters)); ++length) {
      for (i64 start = 0; start + length <= len(characters); ++start) {
        hashes[start] = extend(hashes[start], characters[start + length - 1]);
        if (length >= min_length) {
          ngram_words.push_back(word);
          ngram_hashes.push_back(hashes[start]);
        }
      }
    }
  }
  return {std::move(ngram_words), std::move(ngram_hashes)};
}

}  // namespace NCE_ISA
