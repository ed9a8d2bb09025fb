// A hash index over a trie's n-grams, in which a look-up reads one cache line. It serves only for
// scoring, since it cannot list a context's successors.
//
// There is a table for each length of n-gram from two words up. An n-gram's *key* is its context's
// place and its last word. A word's *place* is its id, and a longer n-gram's is the number of its
// slot in its table. A slot holds the *code* of the n-gram's `NgramSummary`, since millions of
// n-grams have only thousands of distinct summaries.
//
// The index is exact, although a slot does not store its key. A key's hash is a permutation of the
// keys. The highest bits of the hash choose a bucket, and the slot stores enough of the lowest bits
// to tell apart all the keys that could be found near that bucket.
#pragma once

#include "ngrams/trie.h"

namespace NCE_ISA {

// What the counts say of an n-gram: how often it occurs, and what follows it as a context.
struct NgramSummary {
  float count = 0;
  float repeats = 0;  // the sum of count - 1 over its successors
  float num_successors = 0;
  float pruned = 0;  // the occurrences whose successors have been pruned

  bool operator==(const NgramSummary&) const = default;
};
constexpr i64 SUMMARY_FIELDS = sizeof(NgramSummary) / sizeof(float);

// An n-gram that has been looked up. If the index lacks it, its summary is all zeros.
struct IndexedNgram {
  const NgramSummary* summary;
  u32 place;
};

// One table of the index. It is a view of arrays that belong to the caller.
class HashTable {
 public:
  static constexpr i64 SLOTS_PER_BUCKET = 10;

  // One cache line. Its slots are filled in order, and an empty one is all zeros.
  struct Bucket {
    std::array<u16, SLOTS_PER_BUCKET> tags;
    // A key whose bucket is full goes on to the next, and leaves its `overflow_bit` set here.
    u32 overflow_bits;
    // Each has a code in its lowest bits, and above that the bits of the hash that follow the tag.
    std::array<u32, SLOTS_PER_BUCKET> entries;
  };

  // A key's hash, in the parts that a search needs.
  struct Search {
    u32 home;  // the first bucket to try
    u32 entry_without_code;
    u16 tag;

    u32 overflow_bit() const { return u32{1} << (tag % 32); }
  };

  // Returns the bytes of the buckets that a table needs for so many n-grams.
  static i64 count_bucket_bytes(i64 num_ngrams);

  // `num_contexts` is the number of places that a context may have.
  HashTable(In<u8> buckets, In<float> summaries, i64 num_contexts, i64 vocab_size);

  i64 num_places() const { return len(buckets) * SLOTS_PER_BUCKET; }
  // Returns the highest code that fits in a slot, which is 0 if the hash takes all of its bits.
  u32 max_code() const { return code_mask; }
  IndexedNgram absent() const { return {summaries.data(), 0}; }

  // Hashes a key, and starts to load its bucket.
  Search start_search(u32 context_place, i32 word) const;
  // Returns the n-gram. It may have to read several buckets.
  IndexedNgram find(const Search& search) const;
  // Returns the n-gram that extends a context by a word.
  IndexedNgram find_after(IndexedNgram context, i32 word) const {
    const bool has_successors = context.summary->num_successors > 0;
    return has_successors ? find(start_search(context.place, word)) : absent();
  }
  // Does what `find` does with only the home bucket, and without branching. If that does not settle
  // the search, it sets `is_settled` to false.
  IndexedNgram find_at_home(const Search& search, bool& is_settled) const;
  void prefetch_second_bucket(const Search& search) const { prefetch(&buckets[search.home + 1]); }

  // Adds a key to `writable`, which must be this table's own buckets. Returns its place, or NONE if
  // there is no free slot near enough to its home.
  static i64 insert(Out<Bucket> writable, const Search& search, u32 code);

 private:
  IndexedNgram read_slot(u32 bucket, u32 slot, u32 code) const;

  In<Bucket> buckets;
  In<NgramSummary> summaries;  // by their codes, of which 0 stands for an absent n-gram
  u64 num_homes;
  u64 multiplier;
  i64 word_bits;
  i64 key_bits;
  i64 code_bits;
  u32 code_mask;
};

// A read-only view of the stored index, which threads may share. Like a trie, it is not trusted:
// look-ups stay within bounds whatever its arrays hold.
class HashIndex {
 public:
  static constexpr i64 MAX_BATCH = 256 + MAX_ORDER;

  // `buckets` has an array for each table. `summaries` has one for the words, in the order of their
  // ids, and then one for each table.
  HashIndex(const Trie& trie, const vector<In<u8>>& buckets, const vector<In<float>>& summaries);

  i64 order() const { return len(tables) + 1; }
  i64 vocab_size() const { return len(word_summaries); }
  IndexedNgram find_word(i32 word) const { return {&word_summaries[word], u32(word)}; }

  // Looks up `words[i]` after `contexts[i]`, for at most MAX_BATCH of them. The contexts all have
  // `level` + 1 words.
  void extend(i64 level, const IndexedNgram* contexts, const i32* words, i64 count,
              IndexedNgram* ngrams) const;

  vector<HashTable> tables;

 private:
  In<NgramSummary> word_summaries;
};

}  // namespace NCE_ISA
