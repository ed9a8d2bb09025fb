#include "evidence.h"

#include <cmath>

#include "scorer.h"

namespace NCE_ISA {
namespace {

float ratio(i64 part, i64 whole) { return float(part) / float(max<i64>(whole, 1)); }

}  // namespace

// The sequences are laid end to end. A token that does not follow the one before it is led in by
// its own context, which no token reads.
void Evidence::gather(const Counted& counts, const i64* places, i64 stride) {
  const Trie& trie = *counts.trie;
  const i64 lengths = trie.order() - 1;
  require(len(counts.floors) == lengths + 2);
  text.assign(1, i32(trie.end_id)), readers.assign(1, {NONE, 0});
  for (i64 sequence = 0, last = NONE; sequence < sequences; ++sequence) {
    for (i64 step = 0; step < window; ++step) {
      const i64 place = places[step * stride + sequence];
      require(place >= 0 && place < len(counts.corpus));
      i64 first = place;
      while (place != last + 1 && first > place - lengths) {
        --first;
        if (first < 0 || counts.corpus[first] == trie.end_id) break;
      }
      for (last = place; first <= place; ++first) {
        text.push_back(first < 0 ? i32(trie.end_id) : counts.corpus[first]);
        readers.emplace_back(first == place ? step * sequences + sequence : NONE, place);
      }
    }
  }
  require_within(In<i32>(text), 0, trie.levels[0].size);
  found.resize((CHUNK + 1) * lengths);
  // If every place was counted, a context that came once came here, and has nothing else to say.
  const i64 least = trie.is_whole && !counts.stretch ? 2 : 0;
  for (i64 start = 1; start < len(text); start += CHUNK) {
    const i64 count = min(len(text) - start, CHUNK);
    trie.look_up(&text[start], count, &found[lengths], least);
    for (i64 at = 0; at < count; ++at) {
      const auto [token, place] = readers[start + at];
      if (token != NONE) weigh(counts, token, place, &found[(at + 1) * lengths]);
    }
    std::copy_n(&found[count * lengths], lengths, found.begin());
  }
  for (i64 token = 0; token < tokens; ++token) {
    for (i64 at = 0; at < 2 * lengths; at += LANES)
      store(features[token] + at, 0.25F * log(1 + load(features[token] + at)));
    std::copy_n(features[token] + 2 * LINE, lengths, features[token] + 2 * lengths);
  }
}

// An n-gram that would have fallen under its floor is lost, as pruning would have lost it.
void Evidence::weigh(const Counted& counts, i64 token, i64 place, const Matches* row) {
  const i64 lengths = counts.trie->order() - 1;
  presences[token][0] = 1;
  for (i64 level = 0; level < lengths; ++level) {
    const Matches& own = row[level];
    bool is_counted = own.context != NONE;
    if (counts.stretch)
      is_counted &= (place + 1 - own.length + counts.stretch) % counts.stretch < counts.counted;
    const bool is_lost = is_counted & (own.times == counts.floors[own.length + 1]);
    const i64 times = is_lost ? 0 : own.times - i64(is_counted & (own.times > 0));
    const i64 kept = own.kinds - i64(is_lost), mass = own.total - own.times + times;
    const i64 occurrences = own.total + own.pruned - i64(is_counted), seen = min<i64>(times, 1);
    const i64 pruned = occurrences < counts.floors[own.length] ? 0 : occurrences - mass;
    features[token][level] = float(mass + pruned);
    features[token][lengths + level] = float(kept + pruned);
    features[token][2 * LINE + level] = ratio(kept + pruned, mass + pruned);
    presences[token][1 + level] = mass > kept;
    presences[token][1 + lengths + level] = ratio(kept, kept + pruned);
    chances[token][1 + level] = ratio(times - seen, mass - kept);
    chances[token][1 + lengths + level] = ratio(seen, kept);
  }
}

vector<float> features_at(const Counted& counts, In<i64> places, i64 sequences) {
  require(counts.trie && sequences > 0 && len(places) % sequences == 0);
  constexpr i64 TOGETHER = 8;  // sequences, whose rows stay in the cache
  const i64 lengths = counts.trie->order() - 1, width = 7 * lengths + 1;
  vector<float> result(len(places) * width);
  Evidence some(len(places) / sequences, min(sequences, TOGETHER));
  for (i64 done = 0; done < sequences; done += some.sequences) {
    const i64 first = min(done, sequences - some.sequences);
    some.gather(counts, places.data() + first, sequences);
    for (i64 token = 0; token < some.tokens; ++token) {
      float *prior = some.presences[token], *chance = some.chances[token];
      for (i64 at = 0; at < padded(2 * lengths + 1, LANES); at += LANES) {
        store(prior + at, if_positive(load(prior + at), log(load(prior + at)), splat(SHUT)));
        store(chance + at,
              if_positive(load(chance + at), log(load(chance + at)), splat(-INFINITY)));
      }
      const i64 row = token / some.sequences * sequences + first + token % some.sequences;
      float* to = std::copy_n(some.features[token], 3 * lengths, &result[row * width]);
      std::copy_n(chance + 1, 2 * lengths, std::copy_n(prior, 2 * lengths + 1, to));
    }
  }
  return result;
}

}  // namespace NCE_ISA
