#include "text/merge_table.h"

#include <numeric>

namespace NCE_ISA {

MergeTable::MergeTable(In<i32> halves, vector<i32> results) : results(std::move(results)) {
  constexpr i64 MERGES_PER_BUCKET = 3;
  constexpr i64 MAX_ATTEMPTS = 20;  // The first nearly always succeeds.
  const i64 num_merges = len(this->results);
  require(num_merges < NO_MERGE && len(halves) == 2 * num_merges);
  require_within(halves, 0, NO_TOKEN);
  vector<u64> entries(num_merges);
  for (i64 priority = 0; priority < num_merges; ++priority) {
    entries[priority] = pack_pair(halves[2 * priority], halves[2 * priority + 1]) | u64(priority);
  }

  pilots.resize(num_merges / MERGES_PER_BUCKET + 1);
  slots.assign(num_merges * 3 / 2 + 16, EMPTY);
  for (i64 attempt = 1; !try_to_fill(entries); ++attempt) {
    require(attempt < MAX_ATTEMPTS, "its merges cannot be hashed");
    multiplier *= LCG_MULTIPLIER;
    slots.assign(slots.size() * 9 / 8, EMPTY);
  }
}

// Returns whether every bucket has a pilot with the present multiplier.
bool MergeTable::try_to_fill(In<u64> entries) {
  // A counting sort groups the entries by their buckets, and keeps their order.
  vector<i32> starts(pilots.size() + 1);
  for (const u64 entry : entries) {
    ++starts[find_bucket(pair_of(entry))];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  vector<u64> grouped(entries.size());
  for (i64 i = len(entries) - 1; i >= 0; --i) {
    grouped[--starts[find_bucket(pair_of(entries[i]))]] = entries[i];
  }

  // Large buckets are the hardest to place, so they go first.
  const auto size_of = [&](i32 bucket) { return starts[bucket + 1] - starts[bucket]; };
  vector<i32> buckets(pilots.size());
  std::iota(buckets.begin(), buckets.end(), 0);
  std::ranges::sort(buckets, std::greater(), size_of);
  for (const i32 bucket : buckets) {
    const In<u64> members = In<u64>(grouped).subspan(starts[bucket], size_of(bucket));
    u8 pilot = 0;
    while (!try_to_place(members, pilot)) {
      if (pilot == UINT8_MAX) {
        return false;
      }
      ++pilot;
    }
    pilots[bucket] = pilot;
  }
  return true;
}

// Puts a bucket's entries into their slots. If one is taken, it takes them out and returns false.
inline bool MergeTable::try_to_place(In<u64> entries, u64 pilot) {
  for (i64 i = 0; i < len(entries); ++i) {
    const u64 pair = pair_of(entries[i]);
    u64& slot = slots[find_slot(pair, pilot)];
    if (slot != EMPTY && pair_of(slot) != pair) {
      for (const u64 placed : entries.first(i)) {
        slots[find_slot(pair_of(placed), pilot)] = EMPTY;
      }
      return false;
    }
    slot = entries[i];
  }
  return true;
}

}  // namespace NCE_ISA
