#include "memory.h"

#include <array>
#include <bit>
#include <cmath>

namespace NCE_ISA {
namespace {

// The n-grams are the nodes of a trie. Counts do not shrink as they age: each new one is larger.
class Recent {
 public:
  struct Node {
    u64 key;
    double count, total, fast_count;  // the total is as a context
  };
  using Trail = std::array<i32, 3>;  // a token's word, pair and triple; 0 if the text is too young
  static constexpr i32 ROOT = 1;

  explicit Recent(i64 tokens) : nodes(ROOT + 1), slots(std::bit_ceil(u64(4 * tokens + 1))) {
    nodes.reserve(3 * tokens + ROOT + 1);
  }

  static i32 context(const Trail& before, i64 length) { return length ? before[length - 1] : ROOT; }

  i32 child(i32 context, i32 word) {
    const u64 key = u64(context) << 32 | uint32_t(word), mask = slots.size() - 1;
    u64 at = key * GOLDEN >> 40 & mask;
    while (slots[at] && nodes[slots[at]].key != key) at = (at + 1) & mask;
    if (!slots[at]) slots[at] = i32(len(nodes)), nodes.push_back({key, 0, 0, 0});
    return slots[at];
  }

  void count(const Trail& before, const Trail& own, double fast, double slow) {
    nodes[own[0]].fast_count += fast, nodes[ROOT].fast_count += fast;
    for (i64 length = 0; length < 3 && own[length]; ++length) {
      nodes[own[length]].count += slow, nodes[context(before, length)].total += slow;
    }
  }

  vector<Node> nodes;

 private:
  vector<i32> slots;
};

}  // namespace

vector<float> recall(In<i32> ids, In<float> chances, In<i64> stretches) {
  // The counts fade by 1/e in 80 tokens, and in 600.
  const double faster = std::exp(1.0 / 80), slower = std::exp(1.0 / 600);
  const double fast_ago = std::pow(faster, -MEMORY_WINDOW),
               slow_ago = std::pow(slower, -MEMORY_WINDOW);
  require(len(ids) == len(chances));
  require_within(stretches, 0, len(ids) + 1);
  vector<float> results;
  for (i64 index = 0; index + 2 < len(stretches); index += 3) {
    const i64 start = stretches[index], first = stretches[index + 1], end = stretches[index + 2];
    require(start <= end && end - start <= LONGEST_MEMORY);
    Recent recent(end - start);
    vector<Recent::Trail> trails(end - start + 1);
    double fast = 1, slow = 1, helped = 0, copied = 0;
    for (i64 place = start; place < end; ++place, fast *= faster, slow *= slower) {
      Recent::Trail* own = &trails[place - start + 1];
      for (i64 length = 0; length < 3 && Recent::context(own[-1], length); ++length) {
        (*own)[length] = recent.child(Recent::context(own[-1], length), ids[place]);
      }
      const Recent::Node &word = recent.nodes[(*own)[0]], &root = recent.nodes[Recent::ROOT];
      std::array<float, 10> row{0, 0, 0, 0, 0, 0, 0, 0, float(helped), float(copied)};
      const auto note = [&](i64 part, double count, double total, double scale) {
        if (total > 1e-4 * scale) {  // less is what rounding has left of forgotten tokens
          row[part] = float(max(count, 0.0) / total), row[4 + part] = float(total / scale);
        }
      };
      if (place >= first) {
        note(0, word.fast_count, root.fast_count, fast);
        for (i64 length = 0; length < 3; ++length) {
          note(1 + length, recent.nodes[(*own)[length]].count,
               recent.nodes[Recent::context(own[-1], length)].total, slow);
        }
        results.insert(results.end(), row.begin(), row.end());
      }
      // How much of the token a tenth of the slowly fading words would have explained.
      const double offered = 0.1 * word.count / (root.total + 1e-9);
      helped += 0.02 * (offered / (offered + chances[place] + 1e-30) - helped);
      copied += 0.15 * (double(recent.nodes[(*own)[2]].count > 1e-4 * slow) - copied);
      recent.count(own[-1], *own, fast, slow);
      if (place - MEMORY_WINDOW >= start) {
        recent.count(own[-MEMORY_WINDOW - 1], own[-MEMORY_WINDOW], -fast * fast_ago,
                     -slow * slow_ago);
      }
    }
  }
  return results;
}

}  // namespace NCE_ISA
