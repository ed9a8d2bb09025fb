// A look-up spends most of its time waiting for memory. So many look-ups go through each stage
// together: one loop prefetches for all of them what the next loop will read. The loops also avoid
// branching on what they have read, since a wrong guess would throw the other loads away.
#include "ngrams/trie.h"

namespace NCE_ISA {
namespace {

constexpr i64 MAX_QUERIES = 128;  // that go through each stage together
// Fewer searches than this leave the memory idle, so they can afford to prefetch speculatively.
constexpr i64 FEW_QUERIES = 24;

// Checks that no read of the first `num_blocks` blocks can leave the arrays.
PackedColumn load_column(In<i64> headers, In<i64> payload, i64 num_blocks) {
  const PackedColumn column{headers.data(), payload.data()};
  require(len(headers) > num_blocks && column.block_offset(num_blocks) < len(payload));
  for (i64 block = 0; block < num_blocks; ++block) {
    const i64 width = column.block_width(block);
    require(0 <= width && width <= MAX_PACKED_BITS);
  }
  return column;
}

}  // namespace

Trie::Trie(In<i64> level_sizes, const vector<In<i64>>& arrays, bool is_unpruned, i64 end_id)
    : end_id(end_id), is_unpruned(is_unpruned) {
  const i64 num_levels = len(level_sizes);
  require(num_levels >= 2 && num_levels <= MAX_ORDER);
  require(len(arrays) == ARRAYS_PER_LEVEL * num_levels);
  require_within(level_sizes, 0, i64{1} << 32);
  require(end_id >= 0 && end_id < level_sizes[0] && level_sizes[0] <= INT32_MAX);
  const i64 word_bits = bits_per_word(level_sizes[0]);
  i64 first_id = 0;
  for (i64 level = 0; level < num_levels; ++level) {
    const In<i64>* stored = &arrays[ARRAYS_PER_LEVEL * level];
    const i64 num_blocks = level_sizes[level] / PACKED_BLOCK_SIZE + 1;
    require(level == 0 || len(stored[WORD_PAYLOAD]) > num_blocks * word_bits);
    levels.push_back(
        {.size = level_sizes[level],
         .first_id = first_id,
         .word_bits = word_bits,
         .words = stored[WORD_PAYLOAD].data(),
         .successor_starts =
             load_column(stored[SUCCESSOR_HEADERS], stored[SUCCESSOR_PAYLOAD], num_blocks),
         .count_sums = load_column(stored[COUNT_HEADERS], stored[COUNT_PAYLOAD], num_blocks)});
    first_id += level_sizes[level];
  }
}

// A search for one word among the successors of one context.
struct Trie::Query {
  // Where the answer goes. It already has the `context`, and for a context of several words, that
  // context's count as its `total`.
  NgramMatch* match;
  const TrieLevel* context_level;
  i64 word;
  i64 node;       // the successor that the search has reached
  i64 num_steps;  // that its binary search takes
  i64 first_successor;

  const TrieLevel& successors() const { return context_level[1]; }
};

// Stage 1: sets `num_successors`, and puts each query's node at its context's first successor.
inline void Trie::read_successor_ranges(Out<Query> queries) const {
  for (Query& query : queries) {
    NgramMatch& match = *query.match;
    const TrieLevel& contexts = *query.context_level;
    const TrieLevel& successors = query.successors();
    const i64 context_node = match.context - contexts.first_id;
    const i64 first = contexts.successor_starts[context_node];
    const i64 end = contexts.successor_starts[context_node + 1];
    // The range is clamped, in case the file is damaged.
    query.first_successor = min(first, successors.size);
    query.node = query.first_successor;
    match.num_successors = std::clamp<i64>(end - first, 0, successors.size - query.node);
    if (contexts.is_unigram_level()) {
      match.total = contexts.count(context_node);
    }
    if (!is_unpruned) {
      successors.count_sums.prefetch_header(query.node);
    }
  }
  if (!is_unpruned) {
    for (const Query& query : queries) {
      const PackedColumn& count_sums = query.successors().count_sums;
      count_sums.prefetch_number(query.node);
      count_sums.prefetch_number(query.node + query.match->num_successors);
    }
  }
}

// Stage 2: moves each query's node to the last successor whose word is at most the query's.
//
// Each is a binary search that tries to advance by 2^(n-1), ..., 2, 1 nodes. All of them take the
// step of a given size together, so the searches are sorted from the longest to the shortest, and
// each joins in when the steps have become small enough.
void Trie::search_successors(Out<Query> queries) const {
  struct Search {
    const i64* words;
    i64 node;
    i64 probe;  // the node that the next step will try
    i64 last_node;
    i64 word;
    Query* query;
  };
  std::array<Search, MAX_QUERIES> searches;
  const i64 word_bits = levels[1].word_bits;

  // A counting sort. Entry n of `group_ends` is first the number of searches of n steps, then the
  // start of that group, and finally its end, which is the number of searches of n steps or more.
  std::array<i32, MAX_PACKED_BITS + 1> group_ends{};
  i64 max_steps = 0;
  for (Query& query : queries) {
    // Successors have distinct, rising words, so a word is no further in than its own id.
    const i64 max_distance = max<i64>(min(query.match->num_successors - 1, query.word), 0);
    query.num_steps = i64(std::bit_width(u64(max_distance)));
    max_steps = max(max_steps, query.num_steps);
    ++group_ends[query.num_steps];
  }
  i32 num_longer = 0;
  for (i64 steps = max_steps; steps >= 0; --steps) {
    const i32 group_size = group_ends[steps];
    group_ends[steps] = num_longer;
    num_longer += group_size;
  }
  for (Query& query : queries) {
    const i64* words = query.successors().words;
    const i64 first_stride = (i64{1} << query.num_steps) >> 1;
    const i64 probe = query.node + first_stride;
    searches[group_ends[query.num_steps]++] = {
        .words = words,
        .node = query.node,
        .probe = probe,
        .last_node = query.node + max<i64>(query.match->num_successors - 1, 0),
        .word = query.word,
        .query = &query};
    prefetch_packed(words, word_bits, probe);
  }

  for (i64 steps_left = max_steps; steps_left > 0; --steps_left) {
    const Out<Search> active(searches.data(), group_ends[steps_left]);
    const i64 next_stride = (i64{1} << steps_left) >> 2;
    if (len(queries) < FEW_QUERIES) {
      // Prefetch the next probe for both outcomes of this step.
      for (const Search& search : active) {
        prefetch_packed(search.words, word_bits, min(search.node + next_stride, search.last_node));
        prefetch_packed(search.words, word_bits, min(search.probe + next_stride, search.last_node));
      }
    }
    for (Search& search : active) {
      const i64 probed_word = read_packed(search.words, word_bits, search.probe);
      // All ones if probed_word <= search.word. Given a comparison, a compiler might branch.
      const i64 advance_mask = (probed_word - search.word - 1) >> 63;
      search.node += (search.probe - search.node) & advance_mask;
      search.probe = min(search.node + next_stride, search.last_node);
      prefetch_packed(search.words, word_bits, search.probe);
    }
  }
  for (const Search& search : In<Search>(searches.data(), group_ends[1])) {
    search.query->node = search.node;
  }
}

// Stage 3: sets `ngram`, `count`, and in a pruned trie `total` and `pruned`.
inline void Trie::read_counts(Out<Query> queries) const {
  std::array<const Query*, MAX_QUERIES> pending;  // those whose counts must be read from the trie
  i64 num_pending = 0;
  for (const Query& query : queries) {
    NgramMatch& match = *query.match;
    const TrieLevel& successors = query.successors();
    if (!is_unpruned) {
      const i64 context_count = match.total;
      match.total = successors.total_count(query.first_successor,
                                           query.first_successor + match.num_successors);
      match.pruned = max<i64>(context_count - match.total, 0);
    }
    const i64 found_mask =
        mask_if((successors.word(query.node) == query.word) & (match.num_successors > 0));
    match.ngram = (successors.first_id + query.node) | ~found_mask;  // NONE is all ones.

    // Two common cases need no read. An only successor has the whole total, and if the total equals
    // the number of successors, each has a count of 1. This formula covers both.
    match.count = (match.total - match.num_successors + 1) & found_mask;
    const i64 pending_mask =
        found_mask & mask_if((match.num_successors != 1) & (match.num_successors != match.total));
    // Where a prefetch is not needed, it goes to node 0, which is already in the cache.
    successors.count_sums.prefetch_header(query.node & pending_mask);
    const bool is_last_level = &successors == &levels.back();
    successors.successor_starts.prefetch_header(is_last_level ? 0 : query.node & found_mask);
    pending[num_pending] = &query;
    num_pending += pending_mask & 1;
  }

  for (const Query* query : std::span(pending.data(), num_pending)) {
    query->successors().count_sums.prefetch_number(query->node);
  }
  // An n-gram that was found will be a context in the next level's queries.
  for (const Query& query : queries) {
    const bool will_be_context =
        (query.match->ngram != NONE) & (&query.successors() != &levels.back());
    query.successors().successor_starts.prefetch_number(query.node & mask_if(will_be_context));
  }
  for (const Query* query : std::span(pending.data(), num_pending)) {
    query->match->count = query->successors().count(query->node);
  }
}

void Trie::answer_queries(Out<Query> queries) const {
  read_successor_ranges(queries);
  search_successors(queries);
  read_counts(queries);
}

// `look_up` for at most MAX_QUERIES tokens.
//
// A token's context of k + 1 words is the n-gram that the previous token matched after its context
// of k words. So the levels are looked up in turn, each for all the tokens.
//
// A context would reach back beyond the start of its line if the previous token is a line end, or
// if that token's own context was cut short. Such a match is marked by a `context_length` of 0, and
// is not searched. The last loop fills it in.
void Trie::look_up_batch(const i32* ids, i64 num_tokens, NgramMatch* matches,
                         i64 min_context_count) const {
  const i64 row_size = order() - 1;
  for (i64 token = 0; token < num_tokens; ++token) {
    levels[0].successor_starts.prefetch_number(ids[token - 1]);
    levels[0].count_sums.prefetch_number(ids[token - 1]);
  }

  std::array<Query, MAX_QUERIES> queries;
  i64 num_queries = 0;
  for (i64 level = 0; level < row_size; ++level) {
    for (i64 token = 0; token < num_tokens; ++token) {
      NgramMatch& match = matches[token * row_size + level];
      match = {.context_length = 1, .context = ids[token - 1]};
      if (level > 0) {
        const NgramMatch& previous = matches[(token - 1) * row_size + level - 1];
        const bool passes_line_start =
            (ids[token - 1] == end_id) | (previous.context_length < level);
        const bool is_too_rare = previous.count < min_context_count;
        match.context_length = passes_line_start ? 0 : level + 1;  // A 0 is replaced below.
        match.context = (passes_line_start | is_too_rare) ? NONE : previous.ngram;
        // The context's own count, which `read_counts` corrects if some successors were pruned.
        match.total = match.context == NONE ? 0 : previous.count;
      }
      // The query is always written, and kept only if it has a context. That saves a branch.
      queries[num_queries] = {.match = &match, .context_level = &levels[level], .word = ids[token]};
      num_queries += i64{match.context != NONE};
    }
    // A single token depends only on the row before it, so all its levels can be searched together.
    if (num_tokens > 1 || level + 1 == row_size) {
      answer_queries(Out<Query>(queries.data(), num_queries));
      num_queries = 0;
    }
  }

  // A context that would pass the start of its line repeats the next shorter one's match.
  for (i64 index = 0; index < num_tokens * row_size; ++index) {
    if (matches[index].context_length == 0) {
      matches[index] = matches[index - 1];
    }
  }
}

void Trie::look_up(const i32* ids, i64 num_tokens, NgramMatch* matches,
                   i64 min_context_count) const {
  for (i64 first = 0; first < num_tokens; first += MAX_QUERIES) {
    look_up_batch(ids + first, min(num_tokens - first, MAX_QUERIES),
                  matches + first * (order() - 1), min_context_count);
  }
}

vector<i64> Trie::look_up_text(In<i32> ids) const {
  require_within(ids, 0, vocab_size());
  vector<i32> text{i32(end_id)};
  text.insert(text.end(), ids.begin(), ids.end());
  const i64 row_size = order() - 1;
  vector<i64> fields(len(text) * row_size * MATCH_FIELDS);
  look_up(text.data() + 1, len(ids), reinterpret_cast<NgramMatch*>(fields.data()) + row_size);
  return fields;
}

Trie::SuccessorRange Trie::find_successors(i64 context) const {
  require(context >= 0 && context < levels.back().first_id);
  i64 level = 0;
  while (context >= levels[level + 1].first_id) {
    ++level;
  }
  const TrieLevel& parents = levels[level];
  const TrieLevel& children = levels[level + 1];
  const i64 parent = context - parents.first_id;
  const i64 first = min(parents.successor_starts[parent], children.size);
  return {children, first, std::clamp(parents.successor_starts[parent + 1], first, children.size)};
}

i32 Trie::successor_at(const NgramMatch& match, double position) const {
  const auto [level, first, end] = find_successors(match.context);
  const auto offset = i64(std::clamp(position, 0.0, double(max<i64>(end - first - 1, 0))));
  return i32(min(level.word(first + offset), vocab_size() - 1));
}

i32 Trie::successor_at_repeat(const NgramMatch& match, double position) const {
  const SuccessorRange range = find_successors(match.context);
  const PackedColumn& repeat_sums = range.level.count_sums;
  // A binary search for the last node whose repeats start at or before the position.
  i64 low = range.first;
  i64 high = range.end;
  while (high - low > 1) {
    const i64 middle = (low + high) / 2;
    if (double(repeat_sums[middle] - repeat_sums[range.first]) <= position) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return successor_at(match, double(low - range.first));
}

vector<i64> Trie::list_successors(i64 context) const {
  vector<i64> words;
  vector<i64> counts;
  for_each_successor(context, [&](i64 word, i64 count) {
    words.push_back(word);
    counts.push_back(count);
  });
  words.insert(words.end(), counts.begin(), counts.end());
  return words;
}

// Returns the node of the next level that extends `node` by `word`, or NONE.
inline i64 Trie::find_successor(i64 level, i64 node, i64 word) const {
  const PackedColumn& starts = levels[level].successor_starts;
  const TrieLevel& successors = levels[level + 1];
  const i64 end = min(starts[node + 1], successors.size);
  const i64 successor = successors.lower_bound(starts[node], end, word);
  return successor < end && successors.word(successor) == word ? successor : NONE;
}

vector<i64> Trie::find_ngrams(In<i32> words) const {
  require_within(words, NONE, vocab_size());
  const i64 num_wanted = len(words) / order();
  vector<i64> ids_and_counts(2 * num_wanted);
  for (i64 index = 0; index < num_wanted; ++index) {
    i64 level = 0;
    i64 node = words[index];
    while (node != NONE && level + 1 < order()) {
      const i64 next_word = words[(level + 1) * num_wanted + index];
      if (next_word == NONE) {
        break;
      }
      node = find_successor(level, node, next_word);
      ++level;
    }
    if (node != NONE) {
      ids_and_counts[index] = levels[level].first_id + node;
      ids_and_counts[num_wanted + index] = levels[level].count(node);
    }
  }
  return ids_and_counts;
}

bool Trie::is_valid() const {
  bool valid = true;
  for (i64 level = 1; level < order() && valid; ++level) {
    const TrieLevel& contexts = levels[level - 1];
    const TrieLevel& successors = levels[level];
    valid = contexts.successor_starts[0] == 0 &&
            contexts.successor_starts[contexts.size] == successors.size;
    for_each_context(level, [&](i64 context, i64 first, i64 end) {
      const i64 min_count = end > first ? 1 : 0;
      valid =
          valid && first <= end && end <= successors.size && contexts.count(context) >= min_count;
      i64 previous_word = NONE;
      for (i64 node = first; node < end && valid; ++node) {
        const i64 word = successors.word(node);
        valid = previous_word < word && word < vocab_size() && successors.count(node) > 0;
        previous_word = word;
      }
    });
  }
  return valid;
}

TrieWalk::TrieWalk(const Trie& trie, i64 order, In<u16> grades, i64 min_grade)
    : trie(trie), grades(grades), order(order), min_grade(min_grade) {
  require(order >= 1 && order <= trie.order());
  require(grades.empty() || len(grades) == trie.num_ngrams());
  end_nodes[0] = trie.vocab_size();
}

std::tuple<vector<i32>, vector<i64>> TrieWalk::next(i64 max_ngrams) {
  vector<i32> words;
  vector<i64> counts;
  while (len(counts) < max_ngrams) {
    if (next_nodes[level] >= end_nodes[level]) {
      if (level == 0) {
        break;
      }
      --level;
      continue;
    }
    const TrieLevel& current = trie.levels[level];
    const i64 node = next_nodes[level]++;
    if (!grades.empty() && grades[current.first_id + node] < min_grade) {
      continue;
    }
    path[level] = i32(level == 0 ? node : current.word(node));
    for (i64 position = 0; position < order; ++position) {
      words.push_back(position <= level ? path[position] : i32(NONE));
    }
    counts.push_back(current.count(node));
    if (level + 1 < order) {
      ++level;
      next_nodes[level] = current.successor_starts[node];
      end_nodes[level] = min(current.successor_starts[node + 1], trie.levels[level].size);
    }
  }
  return {std::move(words), std::move(counts)};
}

}  // namespace NCE_ISA
