#include "embedding/subword_model.h"

namespace NCE_ISA {
namespace {

// These are the library's.
constexpr Text CONTINUATION_MARK = "##";
constexpr Text WORD_START_MARK = "▁";
constexpr i64 MAX_WORD_PIECE_CHARACTERS = 100;  // A longer word is unknown.
constexpr double UNKNOWN_PENALTY = 10;          // below the least likely token

constexpr i64 PREFETCHED_PREFIXES = 8;

// Returns the two texts joined in `buffer`, with as many bytes after them as a `HashedWord` reads.
Text join_padded(Text first, Text second, std::string& buffer) {
  buffer.assign(first).append(second).append(HashedWord::MIN_READABLE_BYTES, ' ');
  return Text(buffer).substr(0, first.size() + second.size());
}

i64 end_of_character(Text text, i64 start) {
  i64 end = start + 1;
  while (end < len(text) && is_continuation_byte(text[end])) {
    ++end;
  }
  return end;
}

}  // namespace

SubwordModel::SubwordModel(In<Text> tokens, In<double> token_log_probs, i32 unk_id)
    : log_probs(token_log_probs.begin(), token_log_probs.end()), unk_id(unk_id) {
  require(0 <= unk_id && unk_id < len(tokens));
  require(log_probs.empty() || log_probs.size() == tokens.size());
  prefixes.reserve(2 * len(tokens));
  // The tokens go in first, so that they get the slots that are tried first.
  for (i64 id = 0; id < len(tokens); ++id) {
    const i64 prefix = prefixes.find_or_add(tokens[id]);
    id_by_prefix.resize(prefixes.size());
    id_by_prefix[prefix] = i32(id);
  }
  for (const Text token : tokens) {
    for (i64 end = 0; end < len(token);) {
      end = end_of_character(token, end);
      prefixes.find_or_add(token.substr(0, end));
    }
  }
  id_by_prefix.resize(prefixes.size(), NONE);
  if (!log_probs.empty()) {
    unk_log_prob = std::ranges::min(log_probs) - UNKNOWN_PENALTY;
  }
}

// Calls `visit(size, id)` for each token of over `min_size` bytes that the text starts with, from
// the shortest to the longest. The text must come from `join_padded`.
template <class Visit>
void SubwordModel::for_each_token_at(Text text, i64 min_size, Visit visit) const {
  const auto hash_prefix = [&](i64 size) {
    return HashedWord({reinterpret_cast<const u8*>(text.data()), size_t(size)});
  };
  for (i64 size = min_size + 1; size <= min(len(text), min_size + PREFETCHED_PREFIXES); ++size) {
    prefixes.prefetch_slot(hash_prefix(size));
  }
  for (i64 size = min_size; size < len(text);) {
    size = end_of_character(text, size);
    const i64 prefix = prefixes.find(hash_prefix(size));
    if (prefix == NONE) {
      return;
    }
    if (id_by_prefix[prefix] != NONE) {
      visit(size, id_by_prefix[prefix]);
    }
  }
}

void SubwordModel::append_subwords(Text word, Workspace& workspace, vector<i32>& ids) const {
  if (log_probs.empty()) {
    append_word_pieces(word, workspace.spelling, ids);
  } else {
    append_likeliest(word, workspace, ids);
  }
}

// Takes the longest token again and again. If none fits somewhere, the whole word is unknown.
void SubwordModel::append_word_pieces(Text word, std::string& spelling, vector<i32>& ids) const {
  if (len(word) - std::ranges::count_if(word, is_continuation_byte) > MAX_WORD_PIECE_CHARACTERS) {
    ids.push_back(unk_id);
    return;
  }
  // Most words are tokens.
  const i64 whole = prefixes.find(word);
  if (whole != NONE && id_by_prefix[whole] != NONE) {
    ids.push_back(id_by_prefix[whole]);
    return;
  }
  const i64 num_earlier_ids = len(ids);
  for (Text mark; !word.empty(); mark = CONTINUATION_MARK) {
    i64 longest_size = 0;
    i32 longest_id = NONE;
    for_each_token_at(join_padded(mark, word, spelling), len(mark), [&](i64 size, i32 id) {
      longest_size = size;
      longest_id = id;
    });
    if (longest_id == NONE) {
      ids.resize(num_earlier_ids);
      ids.push_back(unk_id);
      return;
    }
    ids.push_back(longest_id);
    word.remove_prefix(longest_size - len(mark));
  }
}

// Finds the subwords with the highest total log-probability. Unknown characters in a row give one
// unknown token.
void SubwordModel::append_likeliest(Text word, Workspace& workspace, vector<i32>& ids) const {
  const Text text = join_padded(WORD_START_MARK, word, workspace.spelling);
  vector<Path>& paths = workspace.paths;
  paths.assign(text.size() + 1, {.log_prob = 0, .last_start = NONE, .last_id = NONE});
  for (i64 start = 0; start < len(text);) {
    const auto offer = [&](i64 end, i32 id, double log_prob) {
      const double total = paths[start].log_prob + log_prob;
      if (paths[end].last_start == NONE || total > paths[end].log_prob) {
        paths[end] = {.log_prob = total, .last_start = start, .last_id = id};
      }
    };
    const i64 next_start = end_of_character(text, start);
    bool is_character_known = false;
    for_each_token_at(text.substr(start), 0, [&](i64 size, i32 id) {
      offer(start + size, id, log_probs[id]);
      is_character_known |= start + size == next_start;
    });
    if (!is_character_known) {
      offer(next_start, unk_id, unk_log_prob);
    }
    start = next_start;
  }

  const i64 num_earlier_ids = len(ids);
  for (i64 end = len(text); end > 0; end = paths[end].last_start) {
    const i32 id = paths[end].last_id;
    const bool repeats_unknown = id == unk_id && len(ids) > num_earlier_ids && ids.back() == id;
    if (!repeats_unknown) {
      ids.push_back(id);
    }
  }
  std::reverse(ids.begin() + num_earlier_ids, ids.end());
}

}  // namespace NCE_ISA
