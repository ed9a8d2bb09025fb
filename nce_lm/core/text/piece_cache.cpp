#include "text/piece_cache.h"

namespace NCE_ISA {

void PieceCache::add(const Key& key, In<i32> ids) {
  constexpr i64 MAX_SETS = 1 << 17;  // They take 8 MB, and hold the words of 100 MB of English.
  constexpr i64 MAX_SPILLED_IDS = 1 << 20;
  if (key.piece_size() > MAX_PIECE_BYTES || ids.empty() || find_set(key).find(key) != nullptr) {
    return;
  }
  // A replaced entry leaves its spilled ids behind. When they are too many, it starts afresh.
  if (len(spilled_ids) + len(ids) > MAX_SPILLED_IDS) {
    *this = {};
  }
  if (2 * num_entries > len(sets) && len(sets) < MAX_SETS) {
    grow();
  }
  if (len(ids) <= MAX_INLINE_IDS) {
    insert({key, {ids[0], len(ids) == 2 ? ids[1] : i32(NONE)}});
  } else {
    insert({key, {-i32(len(ids)), i32(len(spilled_ids))}});
    spilled_ids.insert(spilled_ids.end(), ids.begin(), ids.end());
  }
}

void PieceCache::insert(const Entry& entry) {
  Set& set = find_set(entry.key);
  Entry& replaced = set.first.key.piece_size() == 0 ? set.first : set.second;
  num_entries += i64{replaced.key.piece_size() == 0};
  replaced = entry;
}

void PieceCache::grow() {
  constexpr i64 FACTOR = 4;
  const HugePageVector<Set> old_sets =
      std::exchange(sets, HugePageVector<Set>(FACTOR * sets.size()));
  set_mask = sets.size() - 1;
  num_entries = 0;
  for (const Set& set : old_sets) {
    for (const Entry& entry : {set.first, set.second}) {
      if (entry.key.piece_size() != 0) {
        insert(entry);
      }
    }
  }
}

}  // namespace NCE_ISA
