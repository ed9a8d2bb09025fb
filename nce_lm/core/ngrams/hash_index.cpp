#include "ngrams/hash_index.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace NCE_ISA {
namespace {

static_assert(sizeof(HashTable::Bucket) == CACHE_LINE_BYTES);

// The mean number of keys in a bucket. With more, too many searches would need a second bucket.
constexpr i64 KEYS_PER_BUCKET = 8;
// A key is stored less than this many buckets after its home. The table has as many spare buckets
// at its end, so that no search has to wrap around.
constexpr i64 DISTANCE_BITS = 8;
constexpr i64 MAX_DISTANCE = 1 << DISTANCE_BITS;

constexpr i64 TAG_BITS = 16;
constexpr i64 ENTRY_BITS = 32;

template <class T, class Stored> In<T> view_as(In<Stored> array) {
  require(array.size_bytes() % sizeof(T) == 0);
  require(reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0);
  return {reinterpret_cast<const T*>(array.data()), array.size_bytes() / sizeof(T)};
}

// Returns a bit for each slot of the bucket that has the tag.
inline u32 match_tags(const HashTable::Bucket& bucket, u16 tag) {
#ifdef __SSE2__
  const auto* halves = reinterpret_cast<const __m128i*>(&bucket);
  const __m128i wanted = _mm_set1_epi16(int16_t(tag));
  const __m128i first_matches = _mm_cmpeq_epi16(_mm_loadu_si128(halves), wanted);
  const __m128i last_matches = _mm_cmpeq_epi16(_mm_loadu_si128(halves + 1), wanted);
  const u32 matches = _mm_movemask_epi8(_mm_packs_epi16(first_matches, last_matches));
  return matches & ((1 << HashTable::SLOTS_PER_BUCKET) - 1);
#else
  u32 matches = 0;
  for (i64 slot = 0; slot < HashTable::SLOTS_PER_BUCKET; ++slot) {
    matches |= u32{bucket.tags[slot] == tag} << slot;
  }
  return matches;
#endif
}

}  // namespace

i64 HashTable::count_bucket_bytes(i64 num_ngrams) {
  return (num_ngrams / KEYS_PER_BUCKET + 1 + MAX_DISTANCE) * CACHE_LINE_BYTES;
}

HashTable::HashTable(In<u8> buckets, In<float> summaries, i64 num_contexts, i64 vocab_size)
    : buckets(view_as<Bucket>(buckets)),
      summaries(view_as<NgramSummary>(summaries)),
      num_homes(len(this->buckets) - MAX_DISTANCE),
      word_bits(bits_per_word(vocab_size)),
      key_bits(word_bits + i64(std::bit_width(u64(num_contexts)))) {
  require(len(this->buckets) > MAX_DISTANCE && num_places() <= UINT32_MAX && key_bits < 64);
  require(!this->summaries.empty());
  // Multiplying by an odd number permutes the numbers of `key_bits` bits.
  multiplier = (HASH_MULTIPLIER >> (64 - key_bits)) | 1;
  // Two hashes that share their lowest `check_bits` differ by at least 2^check_bits. That must put
  // their homes at least MAX_DISTANCE apart, so that a search for one can never meet the other.
  const i64 home_bits = i64(std::bit_width(num_homes)) - 1;
  const i64 check_bits = max(key_bits - home_bits + DISTANCE_BITS, TAG_BITS);
  code_bits = max<i64>(TAG_BITS + ENTRY_BITS - check_bits, 0);
  code_mask = u32((u64{1} << code_bits) - 1);
}

HashTable::Search HashTable::start_search(u32 context_place, i32 word) const {
  const u64 key = (u64{context_place} << word_bits) | u32(word);
  const u64 hash = key * multiplier;
  const u64 fraction = hash << (64 - key_bits);  // of the table, in units of 2⁻⁶⁴
  const auto home = u32((static_cast<unsigned __int128>(fraction) * num_homes) >> 64);
  prefetch(&buckets[home]);
  // The tag gets the highest of the stored bits, which are the best mixed.
  const u64 stored_bits = hash << code_bits;
  return {
      .home = home, .entry_without_code = u32(stored_bits), .tag = u16(stored_bits >> ENTRY_BITS)};
}

inline IndexedNgram HashTable::read_slot(u32 bucket, u32 slot, u32 code) const {
  const i64 safe_code = min<i64>(code, len(summaries) - 1);  // in case the file is damaged
  return {&summaries[safe_code], u32(bucket * SLOTS_PER_BUCKET + slot)};
}

IndexedNgram HashTable::find(const Search& search) const {
  for (u32 index = search.home; index < search.home + MAX_DISTANCE; ++index) {
    const Bucket& bucket = buckets[index];
    // Each pass takes the lowest bit, and then clears it.
    for (u32 matches = match_tags(bucket, search.tag); matches != 0; matches &= matches - 1) {
      const u32 slot = std::countr_zero(matches);
      const u32 code = bucket.entries[slot] ^ search.entry_without_code;
      if (code <= code_mask) {
        return read_slot(index, slot, code);
      }
    }
    if ((bucket.overflow_bits & search.overflow_bit()) == 0) {
      break;
    }
  }
  return absent();
}

inline IndexedNgram HashTable::find_at_home(const Search& search, bool& is_settled) const {
  constexpr u32 LAST_SLOT_BIT = 1 << (SLOTS_PER_BUCKET - 1);
  const Bucket& bucket = buckets[search.home];
  const u32 matches = match_tags(bucket, search.tag);
  const u32 slot = std::countr_zero(matches | LAST_SLOT_BIT);  // If none matches, any will do.
  const u32 code = bucket.entries[slot] ^ search.entry_without_code;
  const bool is_found = (matches != 0) & (code <= code_mask);
  const bool may_be_elsewhere = (matches | (bucket.overflow_bits & search.overflow_bit())) != 0;
  is_settled = is_found | !may_be_elsewhere;
  return read_slot(search.home, slot, code & u32(mask_if(is_found)));
}

i64 HashTable::insert(Out<Bucket> writable, const Search& search, u32 code) {
  for (i64 index = search.home; index < search.home + MAX_DISTANCE; ++index) {
    Bucket& bucket = writable[index];
    const i64 num_filled = SLOTS_PER_BUCKET - std::ranges::count(bucket.entries, 0);
    if (num_filled < SLOTS_PER_BUCKET) {
      bucket.tags[num_filled] = search.tag;
      bucket.entries[num_filled] = search.entry_without_code | code;
      return index * SLOTS_PER_BUCKET + num_filled;
    }
    bucket.overflow_bits |= search.overflow_bit();
  }
  return NONE;
}

HashIndex::HashIndex(const Trie& trie, const vector<In<u8>>& buckets,
                     const vector<In<float>>& summaries) {
  require(len(buckets) == trie.order() - 1 && len(summaries) == trie.order());
  word_summaries = view_as<NgramSummary>(summaries[0]);
  require(len(word_summaries) >= trie.vocab_size());
  word_summaries = word_summaries.first(trie.vocab_size());
  for (i64 level = 0; level < len(buckets); ++level) {
    const i64 num_contexts = level == 0 ? vocab_size() : tables.back().num_places();
    tables.emplace_back(buckets[level], summaries[level + 1], num_contexts, vocab_size());
  }
}

// Each loop starts the loads that the next one needs. None branches on what it has read, since a
// wrong guess would throw the other loads away.
void HashIndex::extend(i64 level, const IndexedNgram* contexts, const i32* words, i64 count,
                       IndexedNgram* ngrams) const {
  const HashTable table = tables[level];  // a local copy, which the compiler can keep in registers
  std::fill_n(ngrams, count, table.absent());
  std::array<i32, MAX_BATCH> wanted;
  const auto has_successors = [&](i64 i) {
    // Nearly every single word has, so its summary is not worth waiting for.
    return level == 0 || contexts[i].summary->num_successors > 0;
  };
  const i64 num_wanted = select_indices(count, has_successors, wanted.data());

  std::array<HashTable::Search, MAX_BATCH> searches;
  for (i64 n = 0; n < num_wanted; ++n) {
    searches[n] = table.start_search(contexts[wanted[n]].place, words[wanted[n]]);
  }

  const auto search_home = [&](i64 n) {
    bool is_settled = false;
    const IndexedNgram ngram = table.find_at_home(searches[n], is_settled);
    prefetch(ngram.summary);
    ngrams[wanted[n]] = ngram;
    return !is_settled;
  };
  std::array<i32, MAX_BATCH> unsettled;
  const i64 num_unsettled = select_indices(num_wanted, search_home, unsettled.data());

  for (const i32 n : In<i32>(unsettled.data(), num_unsettled)) {
    table.prefetch_second_bucket(searches[n]);
  }
  for (const i32 n : In<i32>(unsettled.data(), num_unsettled)) {
    ngrams[wanted[n]] = table.find(searches[n]);
  }
}

}  // namespace NCE_ISA
