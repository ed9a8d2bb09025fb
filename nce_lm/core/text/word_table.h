// A hash table that numbers distinct words, and a fast way to split clean text into words for it.
#pragma once

#include "text/characters.h"

namespace NCE_ISA {

// One round of mixing for a hash. The high bits of the result are the best mixed.
inline u64 mix_hash(u64 number) { return (number ^ (number >> 32)) * HASH_MULTIPLIER; }

// A word in a buffer, with its hash. Words are read eight bytes at a time, so at least eight bytes
// from `start` must be readable, even if the word is shorter.
struct HashedWord {
  const u8* start;
  i64 size;
  u64 hash;

  Text text() const { return as_text({start, size_t(size)}); }
};

// The words are numbered from 0, in the order in which they were added.
class WordTable {
 public:
  i64 size() const { return len(offsets) - 1; }
  // Returns the length of all the words, with a space after each.
  i64 num_bytes() const { return offsets.back(); }
  Text operator[](i64 index) const {
    return as_text(spellings).substr(offsets[index], word_size(index));
  }

  // Returns the word's index, or NONE.
  i64 find(Text word) const;
  i64 find(const HashedWord& word) const;
  // Returns the word's index, after adding it if it is new.
  i64 find_or_add(Text word);
  // Adds a word that is not in the table, and returns its index.
  i64 add_new(Text word);

  // Returns the index of each word of a clean text, and adds those that are new.
  vector<i32> find_or_add_all(In<u8> text);
  // Returns the words from that index on, each followed by a space.
  vector<u8> spellings_from(i64 first_index) const;

  // Splits a clean text into words, where a line end counts as the word "\n". It calls `visit` with
  // a few hundred at a time, having prefetched what `find` will read for them. The byte before each
  // word is readable, and is NUL before the first.
  void for_each_batch(In<u8> text, const std::function<void(In<HashedWord>)>& visit) const;

 private:
  struct Slot {
    u32 offset;          // of the word in `spellings`
    u32 index_plus_one;  // or 0 if the slot is empty
  };
  static constexpr i64 SPARE_BYTES = 8;  // after the last word, so that eight bytes can be read

  i64 word_size(i64 index) const { return offsets[index + 1] - offsets[index] - 1; }
  u64 slot_mask() const { return slots.size() - 1; }
  void assign_slot(i64 index);

  vector<Slot> slots = vector<Slot>(64);  // open addressing, and at most half full
  vector<i64> offsets{0};                 // the size() + 1 boundaries of the words in `spellings`
  vector<u8> spellings = vector<u8>(SPARE_BYTES);  // each word and a space, then the spare bytes
};

// Returns a word's first eight bytes. Any that lie beyond its end are shifted out.
inline u64 load_word_prefix(const u8* word, i64 size) {
  return load_u64(word) << (8 * (8 - std::clamp<i64>(size, 1, 8)));
}

// The next two functions read a word's first and last eight bytes, which may overlap, and loop only
// over what lies between. Most words have nothing there, so the loop's branch is well predicted.

inline u64 hash_word(const u8* word, i64 size) {
  const i64 tail = max<i64>(size - 8, 0);
  u64 hash = mix_hash(load_word_prefix(word, size) + size);
  for (i64 i = 8; i < tail; i += 8) {
    hash = mix_hash(hash + load_u64(word + i));
  }
  return mix_hash(hash + load_word_prefix(word + tail, size)) >> 32;
}

inline bool are_words_equal(const u8* one, const u8* other, i64 size) {
  const i64 tail = max<i64>(size - 8, 0);
  u64 differences = load_word_prefix(one, size) ^ load_word_prefix(other, size);
  differences |= load_word_prefix(one + tail, size) ^ load_word_prefix(other + tail, size);
  for (i64 i = 8; i < tail; i += 8) {
    differences |= load_u64(one + i) ^ load_u64(other + i);
  }
  return differences == 0;
}

inline i64 WordTable::find(const HashedWord& word) const {
  for (u64 probe = word.hash;; ++probe) {
    const Slot slot = slots[probe & slot_mask()];
    if (slot.index_plus_one == 0) {
      return NONE;
    }
    // A slot does not store its word's size, but a stored word ends at a space.
    const i64 end = slot.offset + word.size;
    const bool ends_there = end < num_bytes() && spellings[end] == ' ';
    if (ends_there && are_words_equal(&spellings[slot.offset], word.start, word.size)) {
      return slot.index_plus_one - 1;
    }
  }
}

}  // namespace NCE_ISA
