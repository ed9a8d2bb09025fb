// Makes the arrays of a `HashIndex` from a trie.
#pragma once

#include <unordered_map>

#include "ngrams/hash_index.h"

namespace NCE_ISA {

class HashIndexBuilder {
 public:
  // The trie must be valid. `buckets` has an array of zeros for each table, with as many bytes as
  // `HashTable::count_bucket_bytes` asks for.
  HashIndexBuilder(const Trie& trie, const vector<Out<u8>>& buckets);

  // Fills the buckets. Returns false if the trie cannot be indexed, because a table has more
  // distinct summaries than its slots have codes for, or a key finds no free slot.
  bool build();

  // Returns the summaries of a level of the trie, as [summaries, SUMMARY_FIELDS]. Zeros fill up
  // the last cache line, since only such an array starts on one in a file.
  vector<float> summaries(i64 level) const;

 private:
  struct SummaryHash {
    size_t operator()(const NgramSummary& summary) const;
  };
  static constexpr i64 RECENT_CODE_BITS = 12;
  struct TableBuilder {
    HashTable table;
    Out<HashTable::Bucket> buckets;
    vector<NgramSummary> summaries{NgramSummary{}};  // The code 0 stands for an absent n-gram.
    std::unordered_map<NgramSummary, u32, SummaryHash> codes;
    // A cache in front of `codes`, by the summary's hash. Most n-grams have one of a few summaries.
    std::array<u32, 1 << RECENT_CODE_BITS> recent_codes{};

    u32 find_or_add_code(const NgramSummary& summary);
  };

  NgramSummary summarise(i64 level, i64 node) const;
  bool add_successors(i64 level, i64 first_context, In<u32> context_places);
  bool add_nodes(i64 level, i64 first_node, In<HashTable::Search> searches);

  const Trie& trie;
  vector<NgramSummary> word_summaries;
  vector<TableBuilder> builders;  // for the trie's levels from 1 on
};

}  // namespace NCE_ISA
