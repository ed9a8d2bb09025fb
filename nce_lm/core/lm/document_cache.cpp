// Counts fade exponentially with age. Shrinking them all after every token would be slow, so each
// new token is instead counted with a larger weight than the last. The weight of the current token
// is the *scale*, and a count divided by it is the faded count.
#include "lm/document_cache.h"

#include <array>
#include <bit>
#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 CACHE_ORDER = 3;
constexpr i64 NUM_CACHE_COMPONENTS = 1 + CACHE_ORDER;

// The weights that mix the cache in were fitted with the constants below. After changing any of
// them, fit those again with scripts/fit-memory.

// The tokens in which a count fades by a factor of e.
constexpr double FAST_LIFETIME = 80;
constexpr double SLOW_LIFETIME = 600;
// A faded count below this is only what rounding has left of tokens that have been forgotten.
constexpr double MIN_FADED_COUNT = 1e-4;

// The cache's *help* with a token is the fraction of its probability that would come from the
// slowly fading words, if those were added to the model's probability with this weight.
constexpr double TRIAL_WEIGHT = 0.1;
// How far each token moves the two running means.
constexpr double HELP_UPDATE_RATE = 0.02;
constexpr double REPEAT_UPDATE_RATE = 0.15;

// A row of the result.
struct CacheStatistics {
  std::array<float, NUM_CACHE_COMPONENTS> probs{};
  std::array<float, NUM_CACHE_COMPONENTS> context_counts{};
  float recent_help = 0;
  float recent_repeats = 0;

  // A component whose context has no count keeps its zeros.
  void set_component(i64 component, double count, double total, double scale) {
    if (total > MIN_FADED_COUNT * scale) {
      probs[component] = float(max(count, 0.0) / total);
      context_counts[component] = float(total / scale);
    }
  }

  void append_to(vector<float>& rows) const {
    const auto fields = std::bit_cast<std::array<float, 2 * NUM_CACHE_COMPONENTS + 2>>(*this);
    rows.insert(rows.end(), fields.begin(), fields.end());
  }
};

// The weighted counts of a segment's n-grams, as a trie whose edges are in a hash table.
class RecentNgrams {
 public:
  struct Node {
    u64 key;            // its parent in the high half, and its last word in the low half
    double count;       // fading slowly
    double total;       // the sum of its children's `count`
    double fast_count;  // of a single word, or for the root the sum of those
  };
  static constexpr i32 NO_NODE = 0;  // It exists, with counts that stay 0.
  static constexpr i32 ROOT = 1;

  // The nodes of the word, the pair and the triple that end with a token. The first two tokens of a
  // segment have NO_NODE for those that would start before it.
  using Ngrams = std::array<i32, CACHE_ORDER>;

  explicit RecentNgrams(i64 num_tokens)
      : nodes(ROOT + 1), slots(std::bit_ceil(u64(4 * num_tokens + 1))) {
    nodes.reserve(CACHE_ORDER * num_tokens + ROOT + 1);
  }

  const Node& operator[](i32 node) const { return nodes[node]; }

  // Returns the node of a token's context of that length, given the previous token's n-grams.
  static i32 context_node(const Ngrams& previous, i64 length) {
    return length == 0 ? ROOT : previous[length - 1];
  }

  // Sets `ngrams`, which starts as NO_NODEs, to those that end with `word`. New ones get nodes.
  void extend(const Ngrams& previous, i32 word, Ngrams& ngrams) {
    for (i64 length = 0; length < CACHE_ORDER; ++length) {
      const i32 context = context_node(previous, length);
      if (context == NO_NODE) {
        break;
      }
      ngrams[length] = find_or_add_child(context, word);
    }
  }

  // Counts a token's n-grams with those weights. Negative weights forget it again.
  void add_token(const Ngrams& previous, const Ngrams& ngrams, double fast_weight,
                 double slow_weight) {
    nodes[ngrams[0]].fast_count += fast_weight;
    nodes[ROOT].fast_count += fast_weight;
    for (i64 length = 0; length < CACHE_ORDER && ngrams[length] != NO_NODE; ++length) {
      nodes[ngrams[length]].count += slow_weight;
      nodes[context_node(previous, length)].total += slow_weight;
    }
  }

 private:
  i32 find_or_add_child(i32 parent, i32 word) {
    const u64 key = (u64(parent) << 32) | u32(word);
    const u64 slot_mask = slots.size() - 1;
    u64 slot = ((key * HASH_MULTIPLIER) >> 40) & slot_mask;
    while (slots[slot] != NO_NODE && nodes[slots[slot]].key != key) {
      slot = (slot + 1) & slot_mask;
    }
    if (slots[slot] == NO_NODE) {
      slots[slot] = i32(len(nodes));
      nodes.push_back({key, 0, 0, 0});
    }
    return slots[slot];
  }

  vector<Node> nodes;
  vector<i32> slots;
};

// Reads a segment into an empty cache, and appends a row for each token from `first_reported` on.
void read_segment(In<i32> ids, In<float> model_probs, i64 first_reported, vector<float>& rows) {
  const double fast_growth = std::exp(1 / FAST_LIFETIME);
  const double slow_growth = std::exp(1 / SLOW_LIFETIME);
  // The scale that a token had when it entered the window, over the scale when it leaves.
  const double fast_window_fade = std::pow(fast_growth, -CACHE_WINDOW);
  const double slow_window_fade = std::pow(slow_growth, -CACHE_WINDOW);

  RecentNgrams cache(len(ids));
  vector<RecentNgrams::Ngrams> history(1 + len(ids));  // Entry i + 1 belongs to token i.
  double fast_scale = 1;
  double slow_scale = 1;
  double recent_help = 0;
  double recent_repeats = 0;
  for (i64 token = 0; token < len(ids); ++token) {
    const RecentNgrams::Ngrams& previous = history[token];
    RecentNgrams::Ngrams& ngrams = history[token + 1];
    cache.extend(previous, ids[token], ngrams);
    const RecentNgrams::Node& word = cache[ngrams[0]];
    const RecentNgrams::Node& root = cache[RecentNgrams::ROOT];

    if (token >= first_reported) {
      CacheStatistics row{.recent_help = float(recent_help),
                          .recent_repeats = float(recent_repeats)};
      row.set_component(0, word.fast_count, root.fast_count, fast_scale);
      for (i64 length = 0; length < CACHE_ORDER; ++length) {
        const RecentNgrams::Node& context = cache[RecentNgrams::context_node(previous, length)];
        row.set_component(1 + length, cache[ngrams[length]].count, context.total, slow_scale);
      }
      row.append_to(rows);
    }

    // The tiny terms keep the two divisions defined.
    const double cache_term = TRIAL_WEIGHT * word.count / (root.total + 1e-9);
    const double help = cache_term / (cache_term + model_probs[token] + 1e-30);
    recent_help += HELP_UPDATE_RATE * (help - recent_help);
    const bool is_repeated_triple = cache[ngrams.back()].count > MIN_FADED_COUNT * slow_scale;
    recent_repeats += REPEAT_UPDATE_RATE * (double(is_repeated_triple) - recent_repeats);

    cache.add_token(previous, ngrams, fast_scale, slow_scale);
    const i64 expired = token - CACHE_WINDOW;
    if (expired >= 0) {
      cache.add_token(history[expired], history[expired + 1], -fast_scale * fast_window_fade,
                      -slow_scale * slow_window_fade);
    }
    fast_scale *= fast_growth;
    slow_scale *= slow_growth;
  }
}

}  // namespace

vector<float> compute_cache_statistics(In<i32> ids, In<float> model_probs, In<i64> segments) {
  require(len(ids) == len(model_probs));
  require_within(segments, 0, len(ids) + 1);
  vector<float> rows;
  for (i64 i = 0; i + 2 < len(segments); i += 3) {
    const i64 start = segments[i];
    const i64 first_reported = segments[i + 1];
    const i64 size = segments[i + 2] - start;
    require(size >= 0 && size <= MAX_CACHE_SEGMENT);
    read_segment(ids.subspan(start, size), model_probs.subspan(start, size), first_reported - start,
                 rows);
  }
  return rows;
}

}  // namespace NCE_ISA
