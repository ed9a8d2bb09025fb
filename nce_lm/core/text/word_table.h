// A hash table that numbers distinct words, and a fast way to split clean text into words for it.
#pragma once

#include "huge_pages.h"
#include "text/characters.h"

namespace NCE_ISA {

// One round of mixing for a hash. The high bits of the result are the best mixed.
inline u64 mix_hash(u64 number) { return (number ^ (number >> 32)) * HASH_MULTIPLIER; }

// Returns the mask for the eight bytes at `offset` in a string, which keeps only those that are
// among the string's first `size`. The offset is at most 16, and the size at most 24.
inline u64 mask_of_prefix(i64 size, i64 offset) {
  alignas(CACHE_LINE_BYTES) static constexpr std::array<i64, 6> ONES_THEN_ZEROS{-1, -1, -1};
  return load_u64(reinterpret_cast<const u8*>(ONES_THEN_ZEROS.data()) + 24 - size + offset);
}

// A word in a buffer, with its hash and its *key*.
//
// The key has the word's first KEY_BYTES bytes and its size. Most words are no longer than that, so
// a table that holds the keys in its slots finds them by reading one cache line.
struct HashedWord {
  static constexpr i64 KEY_BYTES = 11;
  static constexpr i64 MIN_READABLE_BYTES = 12;

  HashedWord() = default;
  // MIN_READABLE_BYTES from the word's start must be readable, even if the word is shorter.
  explicit HashedWord(In<u8> word);

  Text text() const { return as_text({start, size_t(size)}); }

  const u8* start;
  i64 size;
  u64 key_head;  // bytes 0 to 7, with zeros after the word's end
  u32 key_tail;  // the size, or KEY_BYTES + 1 if that is less, and then bytes 8 to 10 likewise
  u32 hash;
};

// The words are numbered from 0, in the order in which they were added.
class WordTable {
 public:
  i64 size() const { return len(offsets) - 1; }
  // Returns the length of all the words, with a space after each.
  i64 num_bytes() const { return offsets.back(); }
  Text operator[](i64 index) const {
    return as_text({&spellings[offsets[index]], offsets[index + 1] - offsets[index] - 1});
  }

  // Returns the word's index, or NONE.
  i64 find(Text word) const;
  i64 find(const HashedWord& word) const;
  // Starts to load what `find` will read.
  void prefetch_slot(const HashedWord& word) const { prefetch(&slots[word.hash & slot_mask]); }
  // Returns the word's index, after adding it if it is new.
  i64 find_or_add(Text word);
  // Adds a word that is not in the table, and returns its index.
  i64 add_new(Text word);
  i64 add_new(const HashedWord& word);
  // Makes room for that many words in all, so that adding them is quicker.
  void reserve(i64 num_words);

  // Returns the index of each word of a clean text, and adds those that are new.
  vector<i32> find_or_add_all(In<u8> text);
  // Returns the index of each word, which may have any bytes. A new word is added if it
  // `adds_new_words`, and otherwise gets NONE.
  vector<i32> look_up_each(In<Text> words, bool adds_new_words);
  // Returns the words from that index on, each followed by a space.
  vector<u8> spellings_from(i64 first_index) const;

  // Splits a clean text into words, where a line end counts as the word "\n". It calls `visit` with
  // a few hundred at a time, having prefetched their slots.
  void for_each_batch(In<u8> text, const std::function<void(In<HashedWord>)>& visit) const;

 private:
  struct Slot {
    u64 key_head;
    u32 key_tail;
    u32 index_plus_one;  // or 0 if the slot is empty
  };
  static constexpr i64 MIN_SLOTS = 64;

  void assign_slot(const HashedWord& word, i64 index);

  HugePageVector<Slot> slots =
      HugePageVector<Slot>(MIN_SLOTS);  // open addressing, and at most half full
  u64 slot_mask = MIN_SLOTS - 1;
  vector<u32> offsets{0};  // the size() + 1 boundaries of the words in `spellings`
  vector<u8> spellings;    // each word and a space, and then at least MIN_READABLE_BYTES to spare
};

[[gnu::always_inline]] inline HashedWord::HashedWord(In<u8> word)
    : start(word.data()), size(len(word)) {
  const i64 key_size = min(size, KEY_BYTES + 1);
  key_head = load_u64(start) & mask_of_prefix(key_size, 0);
  const u64 bytes_4_to_11 = load_u64(start + 4) & mask_of_prefix(key_size, 4);
  key_tail = u32(bytes_4_to_11 >> 32 << 8) | u32(key_size);

  u64 state = (key_head * HASH_MULTIPLIER) + key_tail;
  if (size > KEY_BYTES) [[unlikely]] {
    for (i64 offset = KEY_BYTES; offset < size; offset += 8) {
      state = mix_hash(state) + load_u64(start + min(offset, size - 8));
    }
  }
  hash = u32(mix_hash(state) >> 32);
}

[[gnu::always_inline]] inline i64 WordTable::find(const HashedWord& word) const {
  for (u64 probe = word.hash;; ++probe) {
    const Slot& slot = slots[probe & slot_mask];
    const i64 index = i64{slot.index_plus_one} - 1;
    const bool has_same_key = slot.key_head == word.key_head && slot.key_tail == word.key_tail;
    if (has_same_key && (word.size <= HashedWord::KEY_BYTES || (*this)[index] == word.text()))
        [[likely]] {
      return index;
    }
    if (index == NONE) {
      return NONE;
    }
  }
}

}  // namespace NCE_ISA
