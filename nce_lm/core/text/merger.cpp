#include "text/merger.h"

#include <queue>

namespace NCE_ISA {
namespace {

// A pair's *key* has its priority, and then its place in its pre-token in this many bits. So the
// lowest key is the next merge.
constexpr i32 PLACE_BITS = 8;
// A pre-token with more pairs than a key can tell apart is merged with a heap.
constexpr i32 MAX_SCANNED_PAIRS = 1 << PLACE_BITS;
// Keys are scanned this many at a time, which covers nearly any pre-token of our own tokenizers.
constexpr i32 SCAN_WIDTH = 32;
// So many symbols are merged at once, which about fill the L1 cache.
constexpr i64 SYMBOLS_AT_ONCE = 2048;

// Row n has the numbers from 0 to n - 1, and then INT32_MAX, which hides another pre-token's keys.
alignas(CACHE_LINE_BYTES) constexpr auto PLACES_BY_COUNT = [] {
  std::array<std::array<i32, SCAN_WIDTH>, SCAN_WIDTH + 1> rows{};
  for (i32 count = 0; count <= SCAN_WIDTH; ++count) {
    for (i32 place = 0; place < SCAN_WIDTH; ++place) {
      rows[count][place] = place < count ? place : INT32_MAX;
    }
  }
  return rows;
}();

}  // namespace

void Merger::clear() {
  grow(1);
  tokens[0] = MergeTable::NO_TOKEN;
  num_symbols = 1;
  num_linked = 1;
  tasks.clear();
  long_tasks.clear();
}

void Merger::grow(i64 capacity) {
  require(capacity < INT32_MAX - SCAN_WIDTH, "a word is too long");
  if (capacity > len(tokens)) {
    tokens.resize(capacity);
    priorities.resize(capacity + SCAN_WIDTH);
    previous.resize(capacity);
    next.resize(capacity);
  }
}

void Merger::finish_pre_token(const i32* end) {
  const i64 end_position = end - tokens.data();
  const i64 num_pairs = end_position - num_symbols - 1;
  if (num_pairs > 0) {
    Task& task = (num_pairs <= MAX_SCANNED_PAIRS ? tasks : long_tasks).emplace_back();
    task.start = i32(num_symbols);
    task.num_pairs = i32(num_pairs);
  }
  tokens[end_position] = MergeTable::NO_TOKEN;
  num_symbols = end_position + 1;
  if (num_symbols - num_linked >= SYMBOLS_AT_ONCE) {
    merge_all();
  }
}

void Merger::merge_all() {
  link_new_symbols();
  merge_in_turns();
  for (const Task& task : long_tasks) {
    merge_long(task);
  }
  long_tasks.clear();
}

void Merger::link_new_symbols() {
  const auto end = i32(num_symbols);
  for (auto position = i32(num_linked); position < end; ++position) {
    previous[position] = position - 1;
    next[position] = position + 1;
  }
  for (i64 position = num_linked; position < end - 1; ++position) {
    priorities[position] = merges.find_priority(tokens[position], tokens[position + 1]);
  }
  num_linked = num_symbols;
}

// The inner loop has a fixed length and no branch, so that it is vectorised.
inline i32 Merger::find_lowest_key(const Task& task) const {
  i32 lowest = INT32_MAX;
  for (i32 first = 0; first < task.num_pairs; first += SCAN_WIDTH) {
    const i32* scanned = &priorities[task.start + first];
    const auto& places = PLACES_BY_COUNT[min(task.num_pairs - first, SCAN_WIDTH)];
    i32 lowest_here = INT32_MAX;
    for (i64 i = 0; i < SCAN_WIDTH; ++i) {
      lowest_here = min(lowest_here, (scanned[i] << PLACE_BITS) | places[i]);
    }
    lowest = min(lowest, lowest_here | first);
  }
  return lowest;
}

// Merges the symbol at that position with the next one.
inline void Merger::merge_at(i32 position) {
  const i32 token = merges.result(priorities[position]);
  const i32 absorbed = next[position];
  const i32 after = next[absorbed];
  tokens[position] = token;
  tokens[absorbed] = MergeTable::NO_TOKEN;
  next[position] = after;
  previous[after] = position;
  priorities[absorbed] = MergeTable::NO_MERGE;
}

// Looks up the two pairs that a merge at that position has made.
inline void Merger::update_priorities(i32 position) {
  const i32 before = previous[position];
  const i32 token = tokens[position];
  priorities[before] = merges.find_priority(tokens[before], token);
  priorities[position] = merges.find_priority(token, tokens[next[position]]);
}

void Merger::merge_in_turns() {
  while (!tasks.empty()) {
    // Every task is written back, but is kept only if it has a merge left, which saves a branch.
    i64 num_kept = 0;
    for (const Task& task : tasks) {
      const i32 key = find_lowest_key(task);
      const i32 next_merge = task.start + (key & (MAX_SCANNED_PAIRS - 1));
      tasks[num_kept] = task;
      tasks[num_kept].next_merge = next_merge;
      num_kept += i64{(key >> PLACE_BITS) < MergeTable::NO_MERGE};
    }
    tasks.resize(num_kept);
    for (const Task& task : tasks) {
      merge_at(task.next_merge);
    }
    for (const Task& task : tasks) {
      update_priorities(task.next_merge);
    }
  }
}

// A scan for each merge would take quadratic time. An entry of the heap is stale if its symbol's
// priority has changed since.
void Merger::merge_long(const Task& task) {
  std::priority_queue<u64, vector<u64>, std::greater<>> heap;  // a priority, and then a position
  const auto push = [&](i32 position) {
    if (priorities[position] != MergeTable::NO_MERGE) {
      heap.push((u64(priorities[position]) << 32) | u64(position));
    }
  };
  for (i32 place = 0; place < task.num_pairs; ++place) {
    push(task.start + place);
  }
  while (!heap.empty()) {
    const auto priority = i32(heap.top() >> 32);
    const auto position = i32(heap.top());
    heap.pop();
    if (priorities[position] == priority) {
      merge_at(position);
      update_priorities(position);
      push(previous[position]);
      push(position);
    }
  }
}

In<i32> Merger::take_tokens(i64 start, i64 end) {
  i64 count = 0;
  for (i64 position = start; position < end; ++position) {
    const i32 token = tokens[position];
    tokens[start + count] = token;
    count += i64{token != MergeTable::NO_TOKEN};
  }
  return In<i32>(tokens).subspan(start, count);
}

}  // namespace NCE_ISA
