#include "ngrams/counting.h"

#include <array>
#include <bit>
#include <numeric>

namespace NCE_ISA {
namespace {

constexpr i64 RADIX_BITS = 10;

// One pass of a radix sort: a stable counting sort by the RADIX_BITS bits from `shift` up.
void sort_by_digit(In<u64> entries, i64 shift, Out<u64> sorted) {
  constexpr u64 DIGIT_MASK = (1 << RADIX_BITS) - 1;
  std::array<u32, 1 << RADIX_BITS> starts{};
  for (const u64 entry : entries) {
    ++starts[(entry >> shift) & DIGIT_MASK];
  }
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
  for (const u64 entry : entries) {
    sorted[starts[(entry >> shift) & DIGIT_MASK]++] = entry;
  }
}

// Returns the indices of a list's n-grams in dictionary order. This is a radix sort, from the last
// word to the first. numpy's own sort is several times slower on some processors.
vector<u32> argsort_ngrams(In<i32> words, i64 order, i64 num_ngrams) {
  vector<u32> indices(num_ngrams);
  std::iota(indices.begin(), indices.end(), 0);
  if (num_ngrams == 0) {
    return indices;
  }
  // An entry has the word to sort by in its high 32 bits, and the n-gram's index in its low ones.
  vector<u64> entries(num_ngrams);
  vector<u64> sorted_entries(num_ngrams);
  for (i64 row = order - 1; row >= 0; --row) {
    const In<i32> row_words = words.subspan(row * num_ngrams, num_ngrams);
    i32 min_word = INT32_MAX;
    i32 max_word = INT32_MIN;
    for (const i32 word : row_words) {
      min_word = min(min_word, word);
      max_word = max(max_word, word);
    }
    for (i64 i = 0; i < num_ngrams; ++i) {
      entries[i] = (u64(i64{row_words[indices[i]]} - min_word) << 32) | indices[i];
    }
    const auto num_bits = i64(std::bit_width(u64(i64{max_word} - min_word)));
    for (i64 bit = 0; bit < num_bits; bit += RADIX_BITS) {
      sort_by_digit(entries, 32 + bit, sorted_entries);
      entries.swap(sorted_entries);
    }
    for (i64 i = 0; i < num_ngrams; ++i) {
      indices[i] = u32(entries[i]);
    }
  }
  return indices;
}

// Returns each key's bucket. All the binary searches take each step together, with no branches.
vector<i32> find_buckets(In<i64> keys, In<i64> bucket_starts) {
  vector<i32> buckets(len(keys));
  i64 num_candidates = len(bucket_starts);
  while (num_candidates > 1) {
    const i64 stride = num_candidates / 2;
    for (i64 i = 0; i < len(keys); ++i) {
      // All ones if the bucket `stride` further on starts at or below the key.
      const i64 advance_mask = (bucket_starts[buckets[i] + stride] - keys[i] - 1) >> 63;
      buckets[i] += i32(stride & advance_mask);
    }
    num_candidates -= stride;
  }
  return buckets;
}

// Calls `visit(row, word)` for each word of the n-gram whose second word is at `position`.
template <class Visit>
void for_each_word(In<i32> ids, i64 end_id, i64 order, i64 position, Visit visit) {
  visit(0, position > 0 ? ids[position - 1] : i32(end_id));
  i32 ended_mask = 0;  // Once the n-gram has ended it is all ones, which turns a word into NONE.
  for (i64 row = 1; row < order; ++row) {
    const i64 next_position = position + row;  // after this row's word
    const i32 word = ids[min(next_position, len(ids)) - 1];
    visit(row, word | ended_mask);
    ended_mask |= i32(mask_if((word == end_id) | (next_position >= len(ids))));
  }
}

}  // namespace

vector<i32> read_ngrams(In<i32> ids, i64 end_id, i64 order, In<i64> positions) {
  constexpr i64 PREFETCH_DISTANCE = 32;
  require_within(positions, 0, len(ids));
  const i64 num_ngrams = len(positions);
  vector<i32> words(order * num_ngrams);
  for (i64 index = 0; index < num_ngrams; ++index) {
    const i64 upcoming = positions[min(index + PREFETCH_DISTANCE, num_ngrams - 1)];
    prefetch(&ids[max<i64>(upcoming - 1, 0)]);
    prefetch(&ids[std::clamp<i64>(upcoming + order - 2, 0, len(ids) - 1)]);
    for_each_word(ids, end_id, order, positions[index],
                  [&](i64 row, i32 word) { words[row * num_ngrams + index] = word; });
  }
  return words;
}

vector<i64> read_sort_keys(In<i32> ids, i64 end_id, i64 num_words, i64 bits_per_word,
                           In<i64> positions) {
  require(num_words > 0 && bits_per_word > 0 && num_words * bits_per_word < 64);
  require_within(positions, 0, len(ids));
  vector<i64> keys(positions.size());
  for (i64 index = 0; index < len(positions); ++index) {
    u64 key = 0;
    // Adding 1 makes NONE into 0, which sorts first.
    for_each_word(ids, end_id, num_words, positions[index],
                  [&](i64 /*row*/, i32 word) { key = (key << bits_per_word) | (u32(word) + 1); });
    keys[index] = i64(key);
  }
  return keys;
}

std::tuple<vector<i32>, vector<i64>> group_by_bucket(In<i64> positions, In<i64> keys,
                                                     In<i64> bucket_starts) {
  require(len(positions) == len(keys) && !bucket_starts.empty());
  const vector<i32> buckets = find_buckets(keys, bucket_starts);
  vector<i64> boundaries(len(bucket_starts) + 1);
  for (const i32 bucket : buckets) {
    ++boundaries[bucket + 1];
  }
  std::partial_sum(boundaries.begin(), boundaries.end(), boundaries.begin());

  vector<i32> grouped(len(positions));
  vector<i64> next_indices = boundaries;
  for (i64 i = 0; i < len(positions); ++i) {
    grouped[next_indices[buckets[i]]++] = i32(positions[i]);
  }
  return {std::move(grouped), std::move(boundaries)};
}

std::tuple<vector<i32>, vector<i64>> sort_and_merge_ngrams(In<i32> words, In<i64> counts, i64 order,
                                                           bool adds_counts) {
  const i64 num_ngrams = len(counts);
  require(len(words) == order * num_ngrams);
  const vector<u32> indices = argsort_ngrams(words, order, num_ngrams);

  // Put the words in order, and flag each n-gram that differs from the one before it.
  vector<i32> sorted_words(len(words));
  vector<i32> differs(num_ngrams);
  for (i64 row = 0; row < order; ++row) {
    i32* row_words = sorted_words.data() + row * num_ngrams;
    for (i64 i = 0; i < num_ngrams; ++i) {
      row_words[i] = words[row * num_ngrams + indices[i]];
    }
    for (i64 i = 1; i < num_ngrams; ++i) {
      differs[i] |= i32(row_words[i] != row_words[i - 1]);
    }
  }

  // Merge the counts of each group of equal n-grams, and note one member of the group.
  vector<i64> merged_counts(num_ngrams);
  vector<i32> members(num_ngrams);
  i64 group = 0;
  for (i64 i = 0; i < num_ngrams; ++i) {
    group += differs[i];
    const i64 count = counts[indices[i]];
    i64& merged = merged_counts[group];
    merged = adds_counts ? merged + count : max(merged, count);
    members[group] = i32(i);
  }
  const i64 num_distinct = num_ngrams == 0 ? 0 : group + 1;

  // Compact the words in place. No word is overwritten before it has been read.
  for (i64 row = 0; row < order; ++row) {
    for (i64 i = 0; i < num_distinct; ++i) {
      sorted_words[row * num_distinct + i] = sorted_words[row * num_ngrams + members[i]];
    }
  }
  sorted_words.resize(order * num_distinct);
  merged_counts.resize(num_distinct);
  return {std::move(sorted_words), std::move(merged_counts)};
}

}  // namespace NCE_ISA
