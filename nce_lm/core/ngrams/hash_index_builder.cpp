// A key needs its context's place, so a context is inserted before its successors. The trie is
// taken in blocks of nodes, depth first, so that only one block's places are kept for each level.
#include "ngrams/hash_index_builder.h"

#include <numeric>

namespace NCE_ISA {
namespace {

constexpr i64 NODES_PER_BLOCK = 256;  // Their buckets are all prefetched before any is written.
constexpr i64 NODES_PER_SIGNAL_CHECK = 1024 * NODES_PER_BLOCK;

}  // namespace

HashIndexBuilder::HashIndexBuilder(const Trie& trie, const vector<Out<u8>>& buckets) : trie(trie) {
  static constexpr std::array<float, SUMMARY_FIELDS> NO_SUMMARIES{};
  require(len(buckets) == trie.order() - 1);
  for (const Out<u8> bytes : buckets) {
    const i64 num_contexts =
        builders.empty() ? trie.vocab_size() : builders.back().table.num_places();
    builders.push_back({.table = HashTable(bytes, NO_SUMMARIES, num_contexts, trie.vocab_size()),
                        .buckets = {reinterpret_cast<HashTable::Bucket*>(bytes.data()),
                                    bytes.size() / sizeof(HashTable::Bucket)}});
  }
}

bool HashIndexBuilder::build() {
  for (i64 word = 0; word < trie.vocab_size(); ++word) {
    word_summaries.push_back(summarise(0, word));
  }
  vector<u32> word_places(trie.vocab_size());
  std::iota(word_places.begin(), word_places.end(), 0);
  return add_successors(0, 0, word_places);
}

vector<float> HashIndexBuilder::summaries(i64 level) const {
  const vector<NgramSummary>& rows = level == 0 ? word_summaries : builders.at(level - 1).summaries;
  vector<float> fields(round_up(len(rows) * SUMMARY_FIELDS, CACHE_LINE_BYTES / sizeof(float)));
  std::memcpy(fields.data(), rows.data(), rows.size() * sizeof(NgramSummary));
  return fields;
}

size_t HashIndexBuilder::SummaryHash::operator()(const NgramSummary& summary) const {
  const auto [first_half, second_half] = std::bit_cast<std::array<u64, 2>>(summary);
  return (std::rotl(first_half * HASH_MULTIPLIER, 32) ^ second_half) * HASH_MULTIPLIER;
}

u32 HashIndexBuilder::TableBuilder::find_or_add_code(const NgramSummary& summary) {
  u32& recent_code = recent_codes[SummaryHash{}(summary) >> (64 - RECENT_CODE_BITS)];
  if (summaries[recent_code] == summary) {
    return recent_code;
  }
  const auto [entry, is_new] = codes.try_emplace(summary, u32(len(summaries)));
  if (is_new) {
    summaries.push_back(summary);
  }
  recent_code = entry->second;
  return recent_code;
}

NgramSummary HashIndexBuilder::summarise(i64 level, i64 node) const {
  const TrieLevel& nodes = trie.levels[level];
  const i64 count = nodes.count(node);
  if (level + 1 == trie.order()) {
    return {.count = float(count)};
  }
  const i64 first = nodes.successor_starts[node];
  const i64 end = nodes.successor_starts[node + 1];
  const i64 total = trie.is_unpruned ? count : trie.levels[level + 1].total_count(first, end);
  return {.count = float(count),
          .repeats = float(total - (end - first)),
          .num_successors = float(end - first),
          .pruned = float(max<i64>(count - total, 0))};
}

// Inserts all that extends some consecutive nodes of a level, given those nodes' places.
bool HashIndexBuilder::add_successors(i64 level, i64 first_context, In<u32> context_places) {
  const PackedColumn& starts = trie.levels[level].successor_starts;
  const TrieLevel& successors = trie.levels[level + 1];
  const HashTable& table = builders[level].table;
  std::array<HashTable::Search, NODES_PER_BLOCK> searches;
  i64 block_size = 0;
  i64 node = starts[first_context];
  for (i64 context = 0; context < len(context_places); ++context) {
    const i64 end = starts[first_context + context + 1];
    for (; node < end; ++node) {
      if (block_size == NODES_PER_BLOCK) {
        if (!add_nodes(level + 1, node - block_size, searches)) {
          return false;
        }
        block_size = 0;
      }
      searches[block_size++] =
          table.start_search(context_places[context], i32(successors.word(node)));
      if (node % NODES_PER_SIGNAL_CHECK == 0) {
        check_signals();
      }
    }
  }
  return add_nodes(level + 1, node - block_size, std::span(searches).first(block_size));
}

// Inserts a block of consecutive nodes, given their keys' hashes, and then all that extends them.
bool HashIndexBuilder::add_nodes(i64 level, i64 first_node, In<HashTable::Search> searches) {
  TableBuilder& builder = builders[level - 1];
  std::array<u32, NODES_PER_BLOCK> places;
  for (i64 i = 0; i < len(searches); ++i) {
    const u32 code = builder.find_or_add_code(summarise(level, first_node + i));
    if (code > builder.table.max_code()) {
      return false;
    }
    const i64 place = HashTable::insert(builder.buckets, searches[i], code);
    if (place == NONE) {
      return false;
    }
    places[i] = u32(place);
  }
  const bool is_last_level = level + 1 == trie.order();
  return is_last_level || add_successors(level, first_node, std::span(places).first(len(searches)));
}

}  // namespace NCE_ISA
