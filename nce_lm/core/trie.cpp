#include "trie.h"

#include <bit>
#include <cmath>
#include <numeric>

namespace NCE_ISA {
namespace {

constexpr i64 AT_ONCE = 128, FEW = 24;  // queries that take turns

i64 word_width(i64 size) { return i64(std::bit_width(u64(max<i64>(size - 1, 1)))); }

Column checked_column(In<i64> heads, In<i64> bits, i64 blocks) {
  const Column column{heads.data(), bits.data()};
  require(len(heads) > blocks && column.start(blocks) < len(bits));
  for (i64 block = 0; block < blocks; ++block) {
    require(u64(column.start(block + 1) - column.start(block)) <= 32);
  }
  return column;
}

// Calls `visit(context, first, end)` for each context of a level's n-grams.
template <class Visit> void for_each_context(const Trie& trie, i64 level, Visit visit) {
  const Level& above = trie.levels[level - 1];
  for (i64 context = 0, first = above.firsts[0]; context < above.size; ++context) {
    if (context % 0x1000 == 0xFFF) check_signals();
    const i64 end = above.firsts[context + 1];
    visit(context, first, end);
    first = end;
  }
}

}  // namespace

i64 Level::search(i64 low, i64 high, i64 wanted) const {
  while (low < high) {
    const i64 middle = (low + high) / 2;
    word(middle) < wanted ? low = middle + 1 : high = middle;
  }
  return low;
}

Trie::Trie(In<i64> sizes, const vector<In<i64>>& columns, bool is_whole, i64 end_id)
    : end_id(end_id), is_whole(is_whole) {
  require(len(sizes) >= 2 && len(sizes) <= MAX_ORDER && len(columns) == 6 * len(sizes));
  require_within(sizes, 0, i64{1} << 32);
  require(end_id >= 0 && end_id < sizes[0] && sizes[0] <= INT32_MAX);
  for (i64 level = 0, before = 0; level < len(sizes); before += sizes[level++]) {
    const In<i64>* own = &columns[6 * level];
    const i64 blocks = sizes[level] / BLOCK + 1, width = word_width(sizes[0]);
    require(!level || len(own[1]) > blocks * width);
    levels.push_back({sizes[level], before, width, own[1].data(),
                      checked_column(own[2], own[3], blocks),
                      checked_column(own[4], own[5], blocks)});
  }
}

struct Trie::Query {
  Matches* found;      // with its context, and its total if that is not a single word
  const Level* level;  // of the context
  i64 word, node, steps, first;
};

// Moves each query's node to the last follower whose word is no higher than its own. The searches
// halve their strides together, and each joins in when the stride is short enough.
void Trie::search(Out<Query> queries) const {
  struct Search {
    const i64* words;
    i64 node, probe, last, word;
    Query* query;
  };
  std::array<Search, AT_ONCE> searches;
  std::array<i32, 33> ends{};  // of the searches with at least so many steps
  i64 most = 0;
  for (Query& query : queries) {
    // A context's words are distinct, so a word is no further in than its id.
    query.steps = i64(std::bit_width(u64(max<i64>(min(query.found->kinds - 1, query.word), 0))));
    most = max(most, query.steps), ++ends[query.steps];
  }
  for (i32 steps = i32(most), longer = 0; steps >= 0; --steps)
    longer += std::exchange(ends[steps], longer);
  const i64 width = levels[1].width;
  for (Query& query : queries) {
    const i64 last = query.node + max<i64>(query.found->kinds - 1, 0),
              *words = query.level[1].words;
    const i64 probe = query.node + (i64{1} << query.steps >> 1);
    searches[ends[query.steps]++] = {words, query.node, probe, last, query.word, &query};
    prefetch_bits(words, width, probe);
  }
  for (i64 steps = most; steps > 0; --steps) {
    const i64 stride = i64{1} << steps >> 2;  // of the next step
    // A few searches leave the memory idle, so they ask for both ways, a step ahead.
    for (const Search& own : std::span(searches.data(), len(queries) < FEW ? ends[steps] : 0)) {
      prefetch_bits(own.words, width, min(own.node + stride, own.last));
      prefetch_bits(own.words, width, min(own.probe + stride, own.last));
    }
    for (Search& own : std::span(searches.data(), ends[steps])) {
      const i64 is_no_higher = (read_bits(own.words, width, own.probe) - own.word - 1) >> 63;
      own.node += (own.probe - own.node) & is_no_higher;
      prefetch_bits(own.words, width, own.probe = min(own.node + stride, own.last));
    }
  }
  for (const Search& own : std::span(searches.data(), most ? ends[1] : 0))
    own.query->node = own.node;
}

// Each loop asks for the memory that the next one reads, and none branches on what it has read.
void Trie::answer(Query* queries, i64 count) const {
  std::array<Query*, AT_ONCE> open;
  i64 opened = 0;
  for (Query& query : std::span(queries, count)) {
    const Level &own = query.level[0], &below = query.level[1];
    const i64 context = query.found->context - own.before, first = own.firsts[context];
    query.node = query.first = min(first, below.size);  // whatever a file says
    query.found->kinds =
        std::clamp<i64>(own.firsts[context + 1] - first, 0, below.size - query.node);
    if (!own.before) query.found->total = own.count(context);
    if (!is_whole) below.sums.prefetch_head(query.node);
  }
  for (const Query& query : std::span(queries, is_whole ? 0 : count)) {
    query.level[1].sums.prefetch_number(query.node);
    query.level[1].sums.prefetch_number(query.node + query.found->kinds);
  }
  search({queries, size_t(count)});
  for (Query& query : std::span(queries, count)) {
    Matches& found = *query.found;
    const Level& below = query.level[1];
    if (!is_whole) {
      const i64 kept = below.total(query.first, query.first + found.kinds);
      found.pruned = max<i64>(std::exchange(found.total, kept) - kept, 0);
    }
    const i64 is_there = -i64((below.word(query.node) == query.word) & (found.kinds > 0));
    found.ngram = (below.before + query.node) | ~is_there;
    // The only follower has the whole total, and followers with no repeats have 1 each.
    found.times = (found.total - found.kinds + 1) & is_there;
    const i64 is_unread = is_there & -i64((found.kinds != 1) & (found.kinds != found.total));
    below.sums.prefetch_head(query.node & is_unread);
    below.firsts.prefetch_head(&below == &levels.back() ? 0 : query.node & is_there);
    open[opened] = &query;
    opened -= is_unread;
  }
  for (const Query* query : std::span(open.data(), opened)) {
    query->level[1].sums.prefetch_number(query->node);
  }
  for (const Query& query : std::span(queries, count)) {  // for the next level
    const bool goes_on = (query.found->ngram != NONE) & (query.level + 1 != &levels.back());
    query.level[1].firsts.prefetch_number(query.node & -i64(goes_on));
  }
  for (const Query* query : std::span(open.data(), opened)) {
    query->found->times = query->level[1].count(query->node);
  }
}

void Trie::look_up(const i32* ids, i64 count, Matches* found, i64 least) const {
  const i64 lengths = order() - 1;
  for (; count > AT_ONCE; count -= AT_ONCE, ids += AT_ONCE, found += AT_ONCE * lengths) {
    look_up(ids, AT_ONCE, found, least);
  }
  std::array<Query, AT_ONCE> queries;
  for (i64 at = 0; at < count; ++at) {
    levels[0].firsts.prefetch_number(ids[at - 1]);
    levels[0].sums.prefetch_number(ids[at - 1]);
  }
  for (i64 level = 0, asked = 0; level < lengths; ++level) {
    for (i64 at = 0; at < count; ++at) {
      Matches& own = found[at * lengths + level] = {0, 0, 0, 0, 1, ids[at - 1], NONE};
      if (level) {
        const Matches& shorter = (&own)[-lengths - 1];
        const bool is_cut = (ids[at - 1] == end_id) | (shorter.length < level);
        own.length = is_cut ? 0 : level + 1;
        own.context = is_cut | (shorter.times < least) ? NONE : shorter.ngram;
        own.total = own.context == NONE ? 0 : shorter.times;
      }
      queries[asked] = {&own, &levels[level], ids[at], 0, 0, 0};
      asked += own.context != NONE;
    }
    // A single token's levels do not depend on each other, so they take turns instead.
    if (count > 1 || level + 1 == lengths) answer(queries.data(), std::exchange(asked, 0));
  }
  for (Matches* own = found; own < found + count * lengths; ++own) {
    if (!own->length) *own = own[-1];  // the shorter context reached its line's start
  }
}

void Trie::expect(i64 level, i64 node, i64 word) const {
  const Level &own = levels[level], &below = levels[level + 1];
  const i64 first = min(own.firsts[node], below.size);
  const i64 last = std::clamp(min(own.firsts[node + 1] - 1, first + word), first, below.size);
  for (i64 part = 0; part <= 4; ++part)
    prefetch_bits(below.words, below.width, first + (last - first) * part / 4);
  below.sums.prefetch_head(last), below.firsts.prefetch_head(last);
}

vector<i64> Trie::look_up_text(In<i32> ids) const {
  require_within(ids, 0, levels[0].size);
  vector<i32> text{i32(end_id)};
  text.insert(text.end(), ids.begin(), ids.end());
  vector<i64> found(len(text) * (order() - 1) * (sizeof(Matches) / 8));
  look_up(text.data() + 1, len(ids), reinterpret_cast<Matches*>(found.data()) + order() - 1);
  return found;
}

vector<i64> Trie::followers(i64 context) const {
  vector<i64> words, counts;
  for_followers(context,
                [&](i64 word, i64 count) { words.push_back(word), counts.push_back(count); });
  words.insert(words.end(), counts.begin(), counts.end());
  return words;
}

vector<i64> Trie::find(In<i32> words) const {
  const i64 count = len(words) / order();
  require_within(words, NONE, levels[0].size);
  vector<i64> result(2 * count);
  for (i64 index = 0; index < count; ++index) {
    i64 level = 0, node = words[index];
    while (node != NONE && level + 1 < order() && words[(level + 1) * count + index] != NONE) {
      const Level &own = levels[level], &below = levels[level + 1];
      const i64 word = words[++level * count + index], end = min(own.firsts[node + 1], below.size);
      node = below.search(own.firsts[node], end, word);
      node = node < end && below.word(node) == word ? node : NONE;
    }
    if (node == NONE) continue;
    result[index] = levels[level].before + node;
    result[count + index] = levels[level].count(node);
  }
  return result;
}

// Whether each n-gram has one context and a count, and a context's words rise.
bool Trie::is_sound() const {
  bool holds = true;
  for (i64 level = 1; level < order() && holds; ++level) {
    const Level &above = levels[level - 1], &own = levels[level];
    holds = above.firsts[0] == 0 && above.firsts[above.size] == own.size;
    for_each_context(*this, level, [&](i64 context, i64 first, i64 end) {
      holds = holds && first <= end && end <= own.size && above.count(context) >= i64(end > first);
      for (i64 node = first, least = 0; node < end && holds; ++node) {
        const i64 word = own.word(node);
        holds = least <= word && word < levels[0].size && own.count(node) > 0;
        least = word + 1;
      }
    });
  }
  return holds;
}

TrieWalk::TrieWalk(const Trie& trie, i64 order, In<uint16_t> grades, i64 least)
    : trie(trie), grades(grades), order(order), least(least) {
  require(order >= 1 && order <= trie.order() && (grades.empty() || len(grades) == trie.size()));
  ends[0] = trie.levels[0].size;
}

std::tuple<vector<i32>, vector<i64>> TrieWalk::next(i64 most) {
  vector<i32> words;
  vector<i64> counts;
  while (len(counts) < most && (level || nodes[0] < ends[0])) {
    if (nodes[level] >= ends[level]) {
      --level;
      continue;
    }
    const Level& own = trie.levels[level];
    const i64 node = nodes[level]++;
    if (!grades.empty() && grades[own.before + node] < least) continue;
    path[level] = i32(level ? own.word(node) : node);
    for (i64 at = 0; at < order; ++at) words.push_back(at <= level ? path[at] : i32(NONE));
    counts.push_back(own.count(node));
    if (level + 1 < order) {
      nodes[++level] = own.firsts[node];
      ends[level] = min(own.firsts[node + 1], trie.levels[level].size);
    }
  }
  return {std::move(words), std::move(counts)};
}

void TrieBuilder::Packer::add(i64 number) {
  block[waiting++] = number;
  if (waiting < BLOCK) return;
  const i64 least = fixed_width ? 0 : std::ranges::min(block);
  const i64 width =
      fixed_width ? fixed_width : i64(std::bit_width(u64(std::ranges::max(block) - least)));
  require(width <= 32, "its counts are too large");
  if (!fixed_width) packed[0].push_back(i64(u64(least) << 32) | start);
  u64 word = 0;
  i64 filled = 0;
  for (const i64 each : block) {
    word |= u64(each - least) << filled;
    filled += width;
    if (filled >= 64) {
      packed[1].push_back(i64(word));
      word = u64(each - least) >> (width - (filled -= 64));
    }
  }
  start += width, waiting = 0;
}

// Both arrays get a word to spare, for the last read.
void TrieBuilder::Packer::finish() {
  while (waiting) add(block[waiting - 1]);
  for (vector<i64>& array : packed) array.push_back(start);
}

TrieBuilder::TrieBuilder(i64 order, i64 size, bool counts_prefixes)
    : order(order),
      counts_prefixes(counts_prefixes),
      packers(order),
      root_followers(size + 1),
      root_counts(size + 1) {
  require(order >= 2 && order <= MAX_ORDER && size > 0);
  for (auto& level : packers) level[0].fixed_width = word_width(size);
  last.fill(NONE), sizes[0] = size;
}

void TrieBuilder::add(In<i32> words, In<i64> counts) {
  const i64 count = len(counts);
  require(len(words) == order * count);
  require_within(words, NONE, sizes[0]);
  for (i64 index = 0; index < count; ++index) {
    bool is_new = false;
    for (i64 level = 0; level < order; ++level) {
      const i64 word = words[level * count + index];
      is_new |= word != std::exchange(last[level], word);
      if (word == NONE) break;
      if (is_new && level) {
        packers[level][0].add(word);
        packers[level][1].add(sizes[level + 1]);
        packers[level][2].add(sums[level] - sizes[level]++);
        root_followers[last[0] + 1] += level == 1;
      }
      if (counts_prefixes || level + 1 == order || words[(level + 1) * count + index] == NONE) {
        (level ? sums[level] : root_counts[word + 1]) += counts[index];
      }
    }
  }
}

vector<i64> TrieBuilder::finish() {
  for (i64 word = 0, followers = 0, total = 0; word <= sizes[0]; ++word) {
    packers[0][1].add(followers += root_followers[word]);
    packers[0][2].add(total += root_counts[word]);
  }
  for (i64 level = 0; level < order; ++level) {
    const std::array<i64, 3> ends{0, sizes[level + 1], sums[level] - sizes[level]};
    for (i64 column = 0; column < 3; ++column) {
      if (level) packers[level][column].add(ends[column]);
      packers[level][column].finish();
    }
  }
  return {sizes.begin(), sizes.begin() + order};
}

vector<i64> TrieBuilder::take(i64 column) {
  return std::exchange(packers.at(column / 6).at(column % 6 / 2).packed.at(column % 2), {});
}

vector<uint16_t> grade(const Trie& trie) {
  constexpr double GRADES = 0x10000, GRADES_PER_NAT = 2048;
  const vector<Level>& levels = trie.levels;
  vector<uint16_t> grades(trie.size());
  std::fill_n(grades.begin(), levels[0].size, UINT16_MAX);
  vector<float> unigram(levels[0].size);
  const auto tokens = double(levels[0].total(0, levels[0].size) + levels[0].size);
  for (i64 word = 0; word < levels[0].size; ++word) {
    unigram[word] = float(double(levels[0].count(word) + 1) / tokens);
  }
  // For each n-gram of the level above: its probability, and its node without its first word.
  vector<float> chances = unigram;
  vector<uint32_t> suffixes;
  for (i64 level = 1; level < trie.order(); ++level) {
    const Level &above = levels[level - 1], &own = levels[level];
    double once = 1, twice = 1;
    for (i64 node = 0; node < own.size; ++node) {
      once += own.count(node) == 1, twice += own.count(node) == 2;
    }
    const double discount = once / (once + 2 * twice);
    vector<float> new_chances(own.size);
    vector<uint32_t> new_suffixes(own.size);
    for_each_context(trie, level, [&](i64 context, i64 first, i64 end) {
      const auto kept = double(own.total(first, end));
      const double total = max(double(above.count(context)), kept);
      const double backoff = (total - kept + discount * double(end - first)) / total;
      i64 low = 0, high = 0;
      if (level > 1 && suffixes[context] != UINT32_MAX) {
        low = levels[level - 2].firsts[suffixes[context]];
        high = levels[level - 2].firsts[i64{suffixes[context]} + 1];
      }
      for (i64 node = first; node < end; ++node) {
        const i64 word = own.word(node);
        low = above.search(low, high, word);
        const i64 suffix = level == 1 ? word : low < high && above.word(low) == word ? low : NONE;
        const double without = backoff * (suffix == NONE ? unigram[word] : chances[suffix]);
        const double expected = double(own.count(node)) - discount;
        new_chances[node] = float(expected / total + without), new_suffixes[node] = suffix;
        const double worth = expected * std::log1p(expected / total / without);
        const double rank = GRADES / 2 + GRADES_PER_NAT * std::log(worth);
        grades[own.before + node] = uint16_t(rank > 0 ? min(rank, GRADES - 2) : 0);
      }
    });
    chances = std::move(new_chances), suffixes = std::move(new_suffixes);
  }
  for (i64 level = trie.order() - 1; level > 1; --level) {
    for_each_context(trie, level, [&](i64 context, i64 first, i64 end) {
      uint16_t& best = grades[levels[level - 1].before + context];
      for (i64 node = first; node < end; ++node)
        best = max(best, grades[levels[level].before + node]);
    });
  }
  return grades;
}

void grade_singles(const Trie& trie, Out<uint16_t> grades) {
  require(len(grades) == trie.size());
  for (const Level& own : std::span(trie.levels).subspan(1)) {
    for (i64 node = 0; node < own.size; ++node) {
      if (node % 0x100000 == 0xFFFFF) check_signals();
      if (own.count(node) < 2 || !grades[own.word(node)]) grades[own.before + node] = 0;
    }
  }
}

}  // namespace NCE_ISA
