#include "ngrams/pruning.h"

#include <cmath>

namespace NCE_ISA {
namespace {

constexpr u16 UNIGRAM_GRADE = UINT16_MAX;
constexpr u32 NO_SUFFIX = UINT32_MAX;

// Maps a loss of log-likelihood, in nats, to 16 bits on a logarithmic scale that spans e^±16.
u16 grade_for_loss(double loss) {
  constexpr double GRADE_OF_ONE_NAT = 1 << 15;
  constexpr double GRADES_PER_FACTOR_OF_E = 2048;
  const double grade = GRADE_OF_ONE_NAT + GRADES_PER_FACTOR_OF_E * std::log(loss);
  return u16(grade > 0 ? min(grade, double(UNIGRAM_GRADE - 1)) : 0);
}

// Returns each word's probability, with one added to every count.
vector<float> estimate_unigram_probs(const TrieLevel& unigrams) {
  vector<float> probs(unigrams.size);
  const auto total = double(unigrams.total_count(0, unigrams.size) + unigrams.size);
  for (i64 word = 0; word < unigrams.size; ++word) {
    probs[word] = float(double(unigrams.count(word) + 1) / total);
  }
  return probs;
}

// Returns Ney's estimate n₁ / (n₁ + 2·n₂) of a level's discount, where nₖ is one more than the
// number of n-grams with a count of k.
double estimate_discount(const TrieLevel& level) {
  double num_once = 1;
  double num_twice = 1;
  for (i64 node = 0; node < level.size; ++node) {
    const i64 count = level.count(node);
    num_once += double(count == 1);
    num_twice += double(count == 2);
  }
  return num_once / (num_once + 2 * num_twice);
}

// What grading a level needs to know about each node of the level before it.
struct LevelEstimates {
  vector<float> probs;   // of its last word after its other words, with interpolation
  vector<u32> suffixes;  // the node of its *suffix*, which lacks its first word; or NO_SUFFIX
};

// Grades the n-grams of one level by their own losses, and returns the estimates for that level.
//
// Without the n-gram (h, w), the model would give w only p' = backoff(h) · p(w | h's suffix), where
// it now gives p = (count - discount) / total + p'. New text of the corpus's size is expected to
// have the n-gram count - discount times, and each of those would lose ln(p / p').
LevelEstimates grade_level(const Trie& trie, i64 level, const LevelEstimates& shorter,
                           In<float> unigram_probs, Out<u16> grades) {
  const TrieLevel& contexts = trie.levels[level - 1];
  const TrieLevel& ngrams = trie.levels[level];
  const double discount = estimate_discount(ngrams);
  LevelEstimates estimates{vector<float>(ngrams.size), vector<u32>(ngrams.size)};
  trie.for_each_context(level, [&](i64 context, i64 first, i64 end) {
    const auto kept_total = double(ngrams.total_count(first, end));
    const double total = max(double(contexts.count(context)), kept_total);
    const double backoff = (total - kept_total + discount * double(end - first)) / total;

    // An n-gram's suffix is as long as its context, so both are nodes of `contexts`. The suffixes
    // are among the successors of the context's suffix, in the same order, so each search starts
    // where the last one ended. A bigram's suffix is just its word.
    i64 candidate = 0;
    i64 candidates_end = 0;
    if (level > 1 && shorter.suffixes[context] != NO_SUFFIX) {
      const PackedColumn& starts = trie.levels[level - 2].successor_starts;
      const i64 context_suffix = shorter.suffixes[context];
      candidate = starts[context_suffix];
      candidates_end = starts[context_suffix + 1];
    }
    for (i64 node = first; node < end; ++node) {
      const i64 word = ngrams.word(node);
      i64 suffix = word;
      if (level > 1) {
        candidate = contexts.lower_bound(candidate, candidates_end, word);
        const bool is_found = candidate < candidates_end && contexts.word(candidate) == word;
        suffix = is_found ? candidate : NONE;
      }
      const float shorter_prob = suffix == NONE ? unigram_probs[word] : shorter.probs[suffix];
      const double prob_without = backoff * shorter_prob;
      const double expected_count = double(ngrams.count(node)) - discount;
      const double loss = expected_count * std::log1p(expected_count / total / prob_without);
      grades[ngrams.first_id + node] = grade_for_loss(loss);
      estimates.probs[node] = float(expected_count / total + prob_without);
      estimates.suffixes[node] = suffix == NONE ? NO_SUFFIX : u32(suffix);
    }
  });
  return estimates;
}

// Finds the repeated n-grams of one line at a time.
//
// It goes from short n-grams to long ones. An n-gram can repeat only if its prefix does, so each
// round keeps only the start positions whose n-grams were repeated. N-grams are compared by hash.
class RepeatFinder {
 public:
  RepeatFinder(In<i32> ids, i64 order, In<i64> word_counts, i64 max_line_length)
      : ids(ids),
        word_counts(word_counts),
        order(order),
        slots(num_slots_for(max_line_length)),
        candidates(max_line_length) {}

  // Appends the line's repeats to `repeats`, as `find_repeats_within_lines` returns them.
  void search_line(i64 start, i64 end, vector<i64>& repeats) {
    for (i64 position = start; position < end; ++position) {
      candidates[position - start] = {position, 0, nullptr};
    }
    const u64 slot_mask = num_slots_for(end - start) - 1;
    i64 num_candidates = end - start;
    for (i64 length = 1; length <= order && num_candidates > 1; ++length) {
      // Only the last candidate can have reached the end of the line.
      num_candidates -= i64{candidates[num_candidates - 1].position + length > end};
      const Out<Candidate> active(candidates.data(), num_candidates);
      extend_and_count(active, length, slot_mask);
      num_candidates = keep_repeated(active, length, repeats);
    }
  }

 private:
  // An entry of a hash table. It is empty unless it was written in the current round, so the table
  // never needs clearing.
  struct Slot {
    u64 hash;
    i64 count;
    i64 round;
  };
  struct Candidate {
    i64 position;
    u64 hash;  // of the n-gram that starts there
    Slot* slot;
  };

  static u64 num_slots_for(i64 line_length) { return std::bit_ceil(u64(8 * line_length)); }

  // Extends each candidate's n-gram to `length` words, and counts the distinct ones.
  void extend_and_count(Out<Candidate> active, i64 length, u64 slot_mask) {
    const i64 round = ++num_rounds;
    for (Candidate& candidate : active) {
      const i32 word = ids[candidate.position + length - 1];
      const u64 hash = ((candidate.hash ^ (candidate.hash >> 32)) + word + 1) * HASH_MULTIPLIER;
      u64 index = (hash >> 40) & slot_mask;
      while ((slots[index].round == round) & (slots[index].hash != hash)) {
        index = (index + 1) & slot_mask;
      }
      Slot& slot = slots[index];
      const i64 count_so_far = slot.count & mask_if(slot.round == round);
      slot = {hash, count_so_far + 1, round};
      candidate.hash = hash;
      candidate.slot = &slot;
    }
  }

  // Lists each repeated n-gram once. Moves their candidates to the front, and returns how many.
  i64 keep_repeated(Out<Candidate> active, i64 length, vector<i64>& repeats) {
    constexpr i64 ALREADY_LISTED = 0;  // as a slot's count
    i64 num_kept = 0;
    for (const Candidate candidate : active) {
      const i64 count = candidate.slot->count;
      const bool is_wanted = (length > 1) | (word_counts[ids[candidate.position]] <= count);
      if ((count > 1) & is_wanted) {
        repeats.insert(repeats.end(), {candidate.position, length, count});
        candidate.slot->count = ALREADY_LISTED;
      }
      active[num_kept] = candidate;
      num_kept += i64{count != 1};
    }
    return num_kept;
  }

  In<i32> ids;
  In<i64> word_counts;
  i64 order;
  i64 num_rounds = 0;
  vector<Slot> slots;
  vector<Candidate> candidates;
};

}  // namespace

vector<u16> grade_ngrams(const Trie& trie) {
  vector<u16> grades(trie.num_ngrams());
  std::fill_n(grades.begin(), trie.vocab_size(), UNIGRAM_GRADE);
  const vector<float> unigram_probs = estimate_unigram_probs(trie.levels[0]);
  LevelEstimates estimates{.probs = unigram_probs, .suffixes = {}};
  for (i64 level = 1; level < trie.order(); ++level) {
    estimates = grade_level(trie, level, estimates, unigram_probs, grades);
  }

  // A context cannot be pruned while any of its extensions stays.
  for (i64 level = trie.order() - 1; level > 1; --level) {
    trie.for_each_context(level, [&](i64 context, i64 first, i64 end) {
      u16& context_grade = grades[trie.levels[level - 1].first_id + context];
      for (i64 node = first; node < end; ++node) {
        context_grade = max(context_grade, grades[trie.levels[level].first_id + node]);
      }
    });
  }
  return grades;
}

void zero_singleton_grades(const Trie& trie, Out<u16> grades) {
  constexpr i64 SIGNAL_PERIOD = 1 << 20;
  require(len(grades) == trie.num_ngrams());
  for (const TrieLevel& level : std::span(trie.levels).subspan(1)) {
    for (i64 node = 0; node < level.size; ++node) {
      if (node % SIGNAL_PERIOD == SIGNAL_PERIOD - 1) {
        check_signals();
      }
      if (level.count(node) < 2 || grades[level.word(node)] == 0) {
        grades[level.first_id + node] = 0;
      }
    }
  }
}

vector<i64> find_repeats_within_lines(In<i32> ids, i64 end_id, i64 order, In<i64> word_counts,
                                      i64 max_line_length) {
  require_within(ids, 0, len(word_counts));
  RepeatFinder finder(ids, order, word_counts, max_line_length);
  vector<i64> repeats;
  i64 start = 0;
  while (start < len(ids)) {
    const i64 limit = min(start + max_line_length, len(ids));
    i64 end = start;
    while (end < limit && ids[end] != end_id) {
      ++end;
    }
    finder.search_line(start, end, repeats);
    const bool was_cut = end - start == max_line_length;
    start = was_cut ? end : end + 1;
  }
  return repeats;
}

}  // namespace NCE_ISA
