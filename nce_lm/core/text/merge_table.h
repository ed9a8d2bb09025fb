// The merges of a byte-pair encoding, in a table whose look-ups have no branches.
#pragma once

#include "common.h"

namespace NCE_ISA {

// A merge joins two neighbouring tokens into one. Merges are numbered by their *priority*, and the
// lowest number is applied first.
//
// Whether a pair has a merge is too hard for the processor to predict, so the table has a perfect
// hash function, by the method of hash and displace. A pair's hash chooses a *bucket*, which has a
// few pairs. The bucket's *pilot* is a number that is mixed into their hashes to give their slots.
// It is chosen so that no two pairs share a slot.
class MergeTable {
 public:
  static constexpr i32 TOKEN_BITS = 21;
  static constexpr i32 PRIORITY_BITS = 22;
  static constexpr i32 NO_TOKEN = (1 << TOKEN_BITS) - 1;  // It merges with nothing.
  static constexpr i32 NO_MERGE = (1 << PRIORITY_BITS) - 1;

  MergeTable() = default;
  // Both are in order of priority. `halves` has each merge's left and right token, and `results`
  // has the token that it makes. A pair that is listed twice gets the later priority.
  MergeTable(In<i32> halves, vector<i32> results);

  // Returns the priority of merging two tokens, or NO_MERGE.
  i32 find_priority(i32 left, i32 right) const {
    const u64 pair = pack_pair(left, right);
    const u64 entry = slots[find_slot(pair, pilots[find_bucket(pair)])];
    // This pair's entry leaves just its priority, and any other leaves a larger number.
    return i32(min<u64>(entry ^ pair, NO_MERGE));
  }

  i32 result(i32 priority) const { return results[priority]; }

 private:
  // An *entry* has a left token, a right token and a priority, from its high bits to its low ones.
  // A *pair* is the same with a priority of 0.
  static constexpr u64 EMPTY = UINT64_MAX;  // NO_TOKEN twice, and NO_MERGE
  static u64 pack_pair(i32 left, i32 right) {
    return ((u64(left) << TOKEN_BITS) | u64(right)) << PRIORITY_BITS;
  }
  static u64 pair_of(u64 entry) { return entry & ~u64{NO_MERGE}; }

  // Maps a hash to a number below `size`, by its high bits and with no division.
  static u64 scale(u64 hash, u64 size) { return u64((__uint128_t{hash} * size) >> 64); }
  u64 find_bucket(u64 pair) const { return scale(pair * multiplier, pilots.size()); }
  u64 find_slot(u64 pair, u64 pilot) const {
    return scale(((pair * multiplier) ^ (pilot << PRIORITY_BITS)) * HASH_MULTIPLIER, slots.size());
  }

  bool try_to_fill(In<u64> entries);
  bool try_to_place(In<u64> entries, u64 pilot);

  u64 multiplier = HASH_MULTIPLIER;
  vector<u8> pilots;
  vector<u64> slots;
  vector<i32> results;
};

}  // namespace NCE_ISA
