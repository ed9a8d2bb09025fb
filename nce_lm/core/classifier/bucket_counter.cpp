#include "classifier/bucket_counter.h"

namespace NCE_ISA {
namespace {

// One thread's counts, in a small hash table, which it adds to the shared totals from time to time.
// Nearly every text has the commonest buckets, so threads that added to the totals directly would
// spend their time waiting for those few cache lines.
class LocalCounts {
 public:
  explicit LocalCounts(Out<u32> totals) : totals(totals) {}

  // Counts those of the buckets that the current text has not had yet.
  void add(In<WeightedRow> buckets) {
    while (2 * (len(filled_slots) + len(buckets)) > len(entries)) {
      grow();
    }
    const u16 text = current_text;
    for (const WeightedRow bucket : buckets) {
      prefetch(&entries[first_slot(bucket.row)]);
    }
    for (const WeightedRow bucket : buckets) {
      Entry& entry = find_or_add(bucket.row);
      entry.count += u16{entry.last_text != text};
      entry.last_text = text;
    }
  }

  void end_text() {
    if (len(filled_slots) > MAX_WAITING_BUCKETS || current_text == UINT16_MAX) {
      flush();
    } else {
      ++current_text;
    }
  }

  // Adds the counts to the totals, and empties the table.
  void flush() {
    constexpr i64 PREFETCH_DISTANCE = 16;
    const i64 num_filled = len(filled_slots);
    for (i64 index = 0; index < num_filled; ++index) {
      const u32 upcoming_slot = filled_slots[min(index + PREFETCH_DISTANCE, num_filled - 1)];
      prefetch(&totals[entries[upcoming_slot].bucket]);
      Entry& entry = entries[filled_slots[index]];
      __atomic_fetch_add(&totals[entry.bucket], u32{entry.count}, __ATOMIC_RELAXED);
      entry = {};
    }
    filled_slots.clear();
    current_text = 1;
  }

 private:
  struct Entry {
    i32 bucket = NONE;
    u16 count = 0;
    u16 last_text = 0;  // the last text that had the bucket
  };
  static constexpr i64 MIN_SLOTS = 1 << 10;
  static constexpr i64 MAX_WAITING_BUCKETS = 3 << 14;  // They fit a table of 1 MiB.

  // A bucket is a hash already.
  i64 first_slot(i32 bucket) const { return bucket & (len(entries) - 1); }

  Entry& find_or_add(i32 bucket) {
    i64 slot = first_slot(bucket);
    while (entries[slot].bucket != bucket) {
      if (entries[slot].bucket == NONE) {
        entries[slot].bucket = bucket;
        filled_slots.push_back(u32(slot));
        break;
      }
      slot = (slot + 1) & (len(entries) - 1);
    }
    return entries[slot];
  }

  void grow() {
    const vector<Entry> old_entries = std::exchange(entries, vector<Entry>(2 * entries.size()));
    const vector<u32> old_slots = std::exchange(filled_slots, {});
    for (const u32 slot : old_slots) {
      find_or_add(old_entries[slot].bucket) = old_entries[slot];
    }
  }

  Out<u32> totals;
  vector<Entry> entries = vector<Entry>(MIN_SLOTS);
  vector<u32> filled_slots;
  u16 current_text = 1;  // Texts are numbered from the last flush.
};

}  // namespace

void count_buckets(const Dictionary& dictionary, const Texts& texts, In<i64> chosen,
                   Out<u32> counts, Out<u32> secret_counts) {
  require(dictionary.alphabet != nullptr);
  require(len(counts) == dictionary.num_rows && len(secret_counts) == dictionary.num_rows);
  FeatureReader reader(dictionary);
  LocalCounts outside_secrets(counts);
  LocalCounts inside_secrets(secret_counts);
  for (const i64 index : chosen) {
    reader.read_all(texts[index], [&](In<WeightedRow> buckets, bool is_secret) {
      LocalCounts& local_counts = is_secret ? inside_secrets : outside_secrets;
      local_counts.add(buckets);
    });
    outside_secrets.end_text();
    inside_secrets.end_text();
  }
  outside_secrets.flush();
  inside_secrets.flush();
}

}  // namespace NCE_ISA
