// Remembers the token ids of short pieces of text, in a bounded amount of memory.
#pragma once

#include "huge_pages.h"
#include "text/word_table.h"

namespace NCE_ISA {

// A piece's hash chooses a *set* of two entries, which is one cache line. An entry holds the piece
// itself, and nearly always its ids too, so a look-up reads nothing else.
//
// A piece that is found moves to the first entry, and a new piece replaces the second. So a run of
// pieces that never come again cannot push out the common ones.
class PieceCache {
 public:
  static constexpr i64 MAX_PIECE_BYTES = 23;
  static constexpr i64 MAX_INLINE_IDS = 2;

  // A piece's bytes, then zeros, and its size in the last byte. A longer piece than MAX_PIECE_BYTES
  // gets a size of one more than that, which no entry has.
  struct Key {
    std::array<u64, 3> words;

    Key() = default;
    // As many bytes as a key has must be readable from the piece's start.
    explicit Key(In<u8> piece) {
      const i64 size = min(len(piece), MAX_PIECE_BYTES + 1);
      for (i64 i = 0; i < len(words); ++i) {
        words[i] = load_u64(piece.data() + 8 * i) & mask_of_prefix(size, 8 * i);
      }
      words[2] = (words[2] << 8 >> 8) | (u64(size) << 56);
    }

    i64 piece_size() const { return i64(words[2] >> 56); }
    u64 hash() const {
      return mix_hash(words[0] * HASH_MULTIPLIER + words[1] * LCG_MULTIPLIER + words[2]) >> 40;
    }
    bool operator==(const Key& other) const {
      const u64 differences =
          (words[0] ^ other.words[0]) | (words[1] ^ other.words[1]) | (words[2] ^ other.words[2]);
      return differences == 0;
    }
  };

  struct Entry {
    Key key;  // all zeros if the entry is empty
    // Either the ids, where the second is NONE if there is only one, or else minus their number
    // and their offset in `spilled_ids`.
    std::array<i32, MAX_INLINE_IDS> ids;

    bool is_spilled() const { return ids[0] < 0; }
    i64 num_inline_ids() const { return ids[1] == NONE ? 1 : 2; }
  };

  struct alignas(CACHE_LINE_BYTES) Set {
    Entry first;
    Entry second;

    // Returns the piece's entry, or nullptr.
    const Entry* find(const Key& key) {
      if (first.key == key) [[likely]] {
        return &first;
      }
      if (second.key == key) {
        std::swap(first, second);
        return &first;
      }
      return nullptr;
    }
  };

  i64 size() const { return num_entries; }
  // The set and the ids that these two return are valid until `add` is called.
  Set& find_set(const Key& key) { return sets[key.hash() & set_mask]; }
  In<i32> get_spilled_ids(const Entry& entry) const {
    return In<i32>(spilled_ids).subspan(entry.ids[1], -entry.ids[0]);
  }

  // Adds a piece with its ids, unless it is too long, has no ids, or is there already.
  void add(const Key& key, In<i32> ids);

 private:
  static constexpr i64 MIN_SETS = 1 << 7;

  void insert(const Entry& entry);
  void grow();

  HugePageVector<Set> sets = HugePageVector<Set>(MIN_SETS);
  u64 set_mask = MIN_SETS - 1;
  i64 num_entries = 0;
  vector<i32> spilled_ids;
};

}  // namespace NCE_ISA
