// The rows of the tables of word vectors that one shard of a batch uses, with their gradients.
#pragma once

#include "lm/training_setup.h"

namespace NCE_ISA {

// Multipliers for 32-bit hashes. Dropout's hash uses all three in turn.
constexpr std::array<u32, 3> HASH_FACTORS{0x45D9F3B, 0x2C1B3C6D, 0x297A2D39};
constexpr i64 ROW_PREFETCH_DISTANCE = 8;  // table rows

// A list of table rows, with a hash table for finding those that it already has.
class RowList {
 public:
  explicit RowList(i64 max_size = 0) { clear(max_size); }

  i64 size() const { return len(keys); }
  RowKey operator[](i64 index) const { return keys[index]; }

  // Empties the list, which can then take up to `max_size` rows.
  void clear(i64 max_size) {
    keys.clear();
    slots.assign(std::bit_ceil(u64(2 * max_size)), 0);
  }

  // Appends a row, even a repeated one, and returns its index. `find_or_append` will not see it.
  i32 append(RowKey key) {
    keys.push_back(key);
    return i32(size() - 1);
  }

  i32 find_or_append(RowKey key) {
    for (u64 probe = (u64(key.packed) * HASH_FACTORS[1]) >> 12;; ++probe) {
      i32& slot = slots[probe & (slots.size() - 1)];
      if (slot == 0) {
        slot = append(key) + 1;
      }
      if (keys[slot - 1].packed == key.packed) {
        return slot - 1;
      }
    }
  }

 private:
  vector<RowKey> keys;
  vector<i32> slots;  // Each holds an index plus one, or 0 if it is empty.
};

// A row's gradient from one shard.
struct RowGradient {
  RowKey key;
  float* gradient;
};

// A row is known by its index in `list`, where the input rows come first.
struct UsedRows {
  UsedRows(const TrainingSetup& setup, i64 max_rows);

  // Returns a row's vector in its table. No table changes until all the gradients are known.
  const float* table_vector(i64 row) const { return setup.vector_for(list[row]); }

  // Copies the vectors of the first `count` rows to `vectors`, where matrix products can use them.
  void gather(i64 count);

  // Sets the output rows' offsets, and clears their gradients.
  void prepare_outputs();

  // Sorts the gradients by the thread that will update their rows. A tied table's rows all get
  // input keys here, so that a word's two uses meet.
  void sort_by_owner();

  const TrainingSetup& setup;
  const i64 max_rows;
  RowList list;
  i64 num_inputs = 0;
  Matrix vectors;               // [gathered rows, dim]
  Matrix gradients;             // [rows, dim]
  vector<float> score_offsets;  // an output row's score, minus its product with the hidden vector
  vector<vector<RowGradient>> gradients_by_owner;
};

}  // namespace NCE_ISA
