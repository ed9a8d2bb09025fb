#include "ngrams/leave_out.h"

namespace NCE_ISA {
namespace {

// A line is a near copy of a counted line if at least this many of its longest n-grams, and at
// least this fraction of them, were counted exactly once. The number keeps short lines from
// matching by accident. Both were chosen by judgement.
constexpr i64 MIN_COPIED_NGRAMS = 6;
constexpr double MIN_COPIED_FRACTION = 0.5;

// Looks up the tokens from `first` up to `end`, of a text that starts a line.
void read_text_counts(const Trie& trie, const HashIndex* index, In<i32> words, i64 first, i64 end,
                      const TokenCounts& counts) {
  CountReader reader(trie, index);
  std::array<i32, MAX_ORDER + CountReader::MAX_TOKENS> chunk;  // after the words before it
  for (i64 start = first; start < end; start += CountReader::MAX_TOKENS) {
    const i64 size = min(end - start, CountReader::MAX_TOKENS);
    for (i64 i = 0; i < MAX_ORDER; ++i) {
      const i64 position = start - MAX_ORDER + i;
      chunk[i] = position < 0 ? i32(trie.end_id) : words[position];
    }
    std::copy_n(&words[start], size, &chunk[MAX_ORDER]);
    require_within(In<i32>(chunk.data(), MAX_ORDER + size), 0, trie.vocab_size());
    reader.read(&chunk[MAX_ORDER], size, counts.from(start));
  }
}

// Whether pruning could explain each n-gram of a line that the counts lack. It may have removed the
// n-gram, or its whole context, unless that is a single word.
bool are_gaps_explained_by_pruning(const TokenCounts& line, i64 num_tokens) {
  bool are_explained = true;
  for (i64 level = 0; level < line.num_levels; ++level) {
    for (i64 token = 0; token < num_tokens; ++token) {
      const bool is_context_gone = (level > 0) & (line.num_successors[level][token] == 0);
      are_explained &=
          (line.ngram_counts[level][token] > 0) | (line.pruned[level][token] > 0) | is_context_gone;
    }
  }
  return are_explained;
}

// Whether a line was counted, or is a near copy of a line that was.
bool is_line_counted(const TokenCounts& line, i64 num_tokens, bool is_corpus) {
  i32 num_found = 0;
  i32 num_counted_once = 0;
  for (const float count : In<float>(line.ngram_counts[line.num_levels - 1], num_tokens)) {
    num_found += i32{count > 0};
    num_counted_once += i32{count == 1};
  }
  const bool is_near_copy = num_counted_once >= MIN_COPIED_NGRAMS &&
                            num_counted_once >= MIN_COPIED_FRACTION * double(num_tokens);
  return num_found == num_tokens || is_near_copy ||
         (is_corpus && are_gaps_explained_by_pruning(line, num_tokens));
}

// Subtracts one record at a time. It keeps its buffers from one to the next.
//
// A *group* is the record's tokens that end with the same n-gram, or that have the same context.
// An n-gram's group is named by the position of its first token.
class RecordSubtracter {
 public:
  explicit RecordSubtracter(i64 end_id) : end_id(end_id) {}

  void subtract(In<i32> words, In<u8> is_counted, const TokenCounts& counts) {
    const i64 num_tokens = len(words);
    context_groups.assign(num_tokens, 0);
    group_ngrams(words);  // With one context for all, these are the groups of the words.
    for (i64 level = 0; level < counts.num_levels; ++level) {
      // A token's context is the n-gram that ends before it. Lines' starts have a group apart.
      const auto line_start_group = i32(num_tokens);
      context_groups[0] = line_start_group;
      for (i64 token = 1; token < num_tokens; ++token) {
        const i32 previous_group = ngram_groups[token - 1];
        context_groups[token] = words[token - 1] == end_id ? line_start_group : previous_group;
      }
      group_ngrams(words);
      subtract_level(is_counted, counts, level);
    }
  }

 private:
  // What the record's counted lines have added to one context.
  struct Contribution {
    float occurrences = 0;  // of its successors
    float successors = 0;   // that no other record has
    float pruned = 0;
  };

  // Groups the tokens by their context's group and their word, in a hash table of positions.
  void group_ngrams(In<i32> words) {
    constexpr i64 SLOTS_PER_TOKEN = 8;  // so that few searches meet another key
    const i64 num_tokens = len(words);
    const u64 num_slots = std::bit_ceil(u64(SLOTS_PER_TOKEN * num_tokens));
    const int shift = std::countl_zero(num_slots - 1);
    slots.assign(num_slots, INT32_MAX);
    keys.resize(num_tokens);
    ngram_groups.resize(num_tokens);
    for (i32 token = 0; token < num_tokens; ++token) {
      const u64 key = (u64(context_groups[token]) << 32) | u32(words[token]);
      keys[token] = key;
      // An empty slot gives the token itself, so only a slot with another key makes this branch.
      u64 slot = (key * HASH_MULTIPLIER) >> shift;
      while (keys[min(slots[slot], token)] != key) {
        slot = (slot + 1) & (num_slots - 1);
      }
      slots[slot] = min(slots[slot], token);
      ngram_groups[token] = slots[slot];
    }
  }

  void subtract_level(In<u8> is_counted, const TokenCounts& counts, i64 level) {
    const i64 num_tokens = len(is_counted);
    float* ngram_counts = counts.ngram_counts[level];
    removed.assign(num_tokens, 0);
    contributions.assign(num_tokens + 1, {});
    for (i64 token = 0; token < num_tokens; ++token) {
      const float count = ngram_counts[token];
      float& removed_so_far = removed[ngram_groups[token]];
      // A near copy of a counted line may have an n-gram more often than the corpus does.
      const bool is_removed = (is_counted[token] != 0) & (removed_so_far < count);
      removed_so_far += float(is_removed);
      Contribution& contribution = contributions[context_groups[token]];
      contribution.occurrences += float(is_removed);
      contribution.successors += float(is_removed & (removed_so_far == count));
      contribution.pruned += float((is_counted[token] != 0) & (count == 0));
    }
    float* repeats = counts.repeats[level];
    float* num_successors = counts.num_successors[level];
    float* pruned = counts.pruned[level];
    for (i64 token = 0; token < num_tokens; ++token) {
      const Contribution contribution = contributions[context_groups[token]];
      ngram_counts[token] -= removed[ngram_groups[token]];
      repeats[token] -= contribution.occurrences - contribution.successors;
      num_successors[token] -= contribution.successors;
      pruned[token] -= min(contribution.pruned, pruned[token]);
    }
  }

  i64 end_id;
  vector<i32> context_groups;
  vector<i32> ngram_groups;
  vector<u64> keys;
  vector<i32> slots;
  vector<float> removed;               // by the n-gram's group
  vector<Contribution> contributions;  // by the context's group
};

}  // namespace

void leave_out_records(const Trie& trie, const HashIndex* index, const RecordText& text,
                       i64 first_record, i64 end_record, Out<float> counts, Out<u8> is_counted) {
  const In<i32> words = text.words;
  const In<i64> record_ends = text.record_ends;
  require(0 <= first_record && first_record <= end_record && end_record <= len(record_ends));
  require(len(is_counted) == len(words) && len(words) < INT32_MAX);
  require(std::ranges::is_sorted(record_ends));
  require_within(record_ends, 0, len(words) + 1);
  const auto start_of = [&](i64 record) { return record == 0 ? 0 : record_ends[record - 1]; };
  const TokenCounts text_counts = view_token_counts(counts, trie.order() - 1, len(words));
  read_text_counts(trie, index, words, start_of(first_record), start_of(end_record), text_counts);

  RecordSubtracter subtracter(trie.end_id);
  for (i64 record = first_record; record < end_record; ++record) {
    const i64 start = start_of(record);
    const i64 end = record_ends[record];
    bool has_counted_line = false;
    for (i64 line_start = start; line_start < end;) {
      const i32* last_word = std::find(&words[line_start], &words[end - 1], trie.end_id);
      const i64 length = last_word + 1 - &words[line_start];
      const bool counted = is_line_counted(text_counts.from(line_start), length, text.is_corpus);
      std::fill_n(&is_counted[line_start], length, u8{counted});
      has_counted_line |= counted;
      line_start += length;
    }
    if (has_counted_line) {
      subtracter.subtract(words.subspan(start, end - start), is_counted.subspan(start, end - start),
                          text_counts.from(start));
    }
  }
}

}  // namespace NCE_ISA
