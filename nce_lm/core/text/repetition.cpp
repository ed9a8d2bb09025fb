#include "text/repetition.h"

#include "text/word_table.h"

namespace NCE_ISA {
namespace {

constexpr i64 MAX_UNJUDGED_BYTES = 20;  // A record this short is never repetitive.
constexpr i64 MIN_BYTES_PER_DISTINCT_SHINGLE = 3;
constexpr i64 MAX_SLOTS = 1 << 14;
constexpr i64 MAX_PROBES = 3;  // After so many full slots, a shingle evicts the one in the next.

// Each record uses as much of the table as suits its size, so its verdict depends on no other.
u64 num_slots_for(i64 num_bytes) { return std::bit_ceil(u64(min<i64>(8 * num_bytes, MAX_SLOTS))); }

// Returns 8, 16, 24 or 32 bytes, which is up to an eighth of the record.
i64 shingle_size_for(i64 num_bytes) { return 8 * std::clamp<i64>(num_bytes / 64, 1, 4); }

// `slots` is a hash table of shingles. An entry has part of a shingle's hash in its high half and
// the `record_tag` in its low half. Other tags count as empty, so the table is never cleared.
bool is_repetitive(In<u8> record, u32 record_tag, Out<u64> slots) {
  const i64 size = len(record);
  if (size <= MAX_UNJUDGED_BYTES) {
    return false;
  }
  const i64 shingle_size = shingle_size_for(size);
  const u64 slot_mask = num_slots_for(size) - 1;
  const i64 max_distinct = size / MIN_BYTES_PER_DISTINCT_SHINGLE;
  i64 num_distinct = 0;
  for (i64 offset = 0; offset < size - shingle_size && num_distinct <= max_distinct; ++offset) {
    u64 key = 0;
    for (i64 i = 0; i < shingle_size; i += 8) {
      key = std::rotl(key, 23) ^ (load_u64(&record[offset + i]) * HASH_MULTIPLIER);
    }
    const u64 hash = mix_hash(key);
    const u64 entry = (hash << 32) | record_tag;
    u64* slot = &slots[(hash >> 48) & slot_mask];
    for (i64 probe = 0; probe < MAX_PROBES && u32(*slot) == record_tag && *slot != entry; ++probe) {
      ++slot;
    }
    num_distinct += i64{*slot != entry};
    *slot = entry;
  }
  return num_distinct <= max_distinct;
}

}  // namespace

vector<u8> flag_repetitive_records(In<u8> text, In<i64> sizes) {
  vector<u64> slots(num_slots_for(len(text)) + MAX_PROBES);
  vector<u8> flags;
  for (const i64 size : sizes) {
    require(size >= 0 && size <= len(text));
    const auto record_tag = u32(flags.size() + 1);
    flags.push_back(u8(is_repetitive(text.first(size), record_tag, slots)));
    text = text.subspan(size);
  }
  return flags;
}

}  // namespace NCE_ISA
