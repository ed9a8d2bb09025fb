#include "counting.h"

#include <array>
#include <bit>
#include <numeric>

namespace NCE_ISA {
namespace {

// A radix sort. numpy's own sort is several times slower on some processors.
vector<uint32_t> dictionary_order(In<i32> words, i64 order, i64 count) {
  constexpr i64 DIGIT = 10;  // bits
  vector<uint32_t> sorted(count);
  std::iota(sorted.begin(), sorted.end(), 0);
  vector<u64> keys(count), spare(count);
  for (i64 row = order - 1; row >= 0 && count; --row) {
    const In<i32> column = words.subspan(row * count, count);
    i32 least = INT32_MAX, most = INT32_MIN;
    for (const i32 word : column) least = min(least, word), most = max(most, word);
    for (i64 at = 0; at < count; ++at)
      keys[at] = u64(i64{column[sorted[at]]} - least) << 32 | sorted[at];
    for (i64 shift = 32; shift < 32 + i64(std::bit_width(u64(i64{most} - least))); shift += DIGIT) {
      std::array<uint32_t, 1 << DIGIT> starts{};
      for (const u64 key : keys) ++starts[key >> shift & (starts.size() - 1)];
      std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
      for (const u64 key : keys) spare[starts[key >> shift & (starts.size() - 1)]++] = key;
      keys.swap(spare);
    }
    for (i64 at = 0; at < count; ++at) sorted[at] = uint32_t(keys[at]);
  }
  return sorted;
}

}  // namespace

vector<i32> ngrams_at(In<i32> ids, i64 end_id, i64 order, In<i64> places) {
  constexpr i64 AHEAD = 16;
  const i64 count = len(places);
  require_within(places, 0, len(ids));
  vector<i32> words(order * count);
  for (i64 index = 0; index < count; ++index) {
    const i64 place = places[index], coming = places[min(index + AHEAD, count - 1)];
    prefetch(&ids[max<i64>(coming - 1, 0)]);
    prefetch(&ids[min(coming + order, len(ids)) - 1]);
    words[index] = place ? ids[place - 1] : i32(end_id);
    i32 has_ended = 0;
    for (i64 at = 1; at < order; ++at) {
      const i32 word = ids[min(place + at, len(ids)) - 1];
      words[at * count + index] = word | has_ended;
      has_ended |= -i32((word == end_id) | (place + at >= len(ids)));
    }
  }
  return words;
}

std::tuple<vector<i32>, vector<i64>> deal(In<i64> places, In<i64> keys, In<i64> bounds) {
  require(len(places) == len(keys) && !bounds.empty());
  vector<i32> parts(len(keys)), dealt(len(keys));
  for (i64 left = len(bounds); left > 1; left -= left / 2) {  // a binary search for all in step
    for (i64 at = 0; at < len(keys); ++at) {
      parts[at] += i32(left / 2 & (bounds[parts[at] + left / 2] - keys[at] - 1) >> 63);
    }
  }
  vector<i64> starts(len(bounds) + 2);
  for (const i32 part : parts) ++starts[part + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (i64 at = 0; at < len(keys); ++at) dealt[starts[parts[at] + 1]++] = i32(places[at]);
  starts.pop_back();
  return {std::move(dealt), std::move(starts)};
}

std::tuple<vector<i32>, vector<i64>> combine(In<i32> words, In<i64> counts, i64 order, bool adds) {
  const i64 count = len(counts);
  require(len(words) == order * count);
  const vector<uint32_t> sorted = dictionary_order(words, order, count);
  vector<i32> ordered(len(words)), is_new(count), firsts(count);
  for (i64 row = 0; row < order; ++row) {
    i32* column = ordered.data() + row * count;
    for (i64 at = 0; at < count; ++at) column[at] = words[row * count + sorted[at]];
    for (i64 at = 1; at < count; ++at) is_new[at] |= i32(column[at] != column[at - 1]);
  }
  vector<i64> totals(count);
  i64 size = min<i64>(count, 1);
  for (i64 at = 0; at < count; ++at) {
    i64& total = totals[(size += is_new[at]) - 1];
    total = adds ? total + counts[sorted[at]] : max(total, counts[sorted[at]]);
    firsts[size - 1] = i32(at);
  }
  for (i64 row = 0; row < order; ++row) {
    for (i64 at = 0; at < size; ++at) ordered[row * size + at] = ordered[row * count + firsts[at]];
  }
  ordered.resize(order * size), totals.resize(size);
  return {std::move(ordered), std::move(totals)};
}

vector<i64> repeats_within_lines(In<i32> ids, i64 end_id, i64 order, In<i64> word_counts,
                                 i64 longest_line) {
  struct Slot {
    u64 key;
    i64 times, turn;
  };
  struct Open {  // an n-gram whose shorter self was repeated
    i64 place;
    u64 key;
    Slot* slot;
  };
  require_within(ids, 0, len(word_counts));
  vector<i64> found;
  vector<Slot> slots(std::bit_ceil(u64(8 * longest_line)));
  vector<Open> open(longest_line);
  for (i64 start = 0, end = 0, turn = 0; start < len(ids);
       start = end + i64(end - start < longest_line)) {
    for (end = start; end < min(start + longest_line, len(ids)) && ids[end] != end_id; ++end) {
      open[end - start] = {end, 0, nullptr};
    }
    const u64 mask = std::bit_ceil(u64(8 * (end - start))) - 1;
    for (i64 length = 1, opened = end - start; length <= order && opened > 1; ++length) {
      opened -= open[opened - 1].place + length > end, ++turn;
      for (Open& each : std::span(open.data(), opened)) {
        each.key = ((each.key ^ each.key >> 32) + ids[each.place + length - 1] + 1) * GOLDEN;
        u64 at = each.key >> 40 & mask;
        while ((slots[at].turn == turn) & (slots[at].key != each.key)) at = (at + 1) & mask;
        slots[at] = {each.key, (slots[at].times & -i64(slots[at].turn == turn)) + 1, turn};
        each.slot = &slots[at];
      }
      for (const Open each : std::span(open.data(), std::exchange(opened, 0))) {
        const i64 times = each.slot->times;
        if ((times > 1) & ((length > 1) | (word_counts[ids[each.place]] <= times))) {
          found.insert(found.end(), {each.place, length, times});
          each.slot->times = 0;  // it has been listed
        }
        open[opened] = each;
        opened += times != 1;
      }
    }
  }
  return found;
}

}  // namespace NCE_ISA
