#include "text/word_encoder.h"

#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 NUM_BYTE_VALUES = 256;
// A longer word is like no other, so every byte of it is taken to be equally likely.
constexpr i64 MAX_SPELT_BYTES = 100;

}  // namespace

WordEncoder::WordEncoder(In<u8> vocabulary, In<i32> ids, i64 end_id, In<i32> spelling_rows,
                         In<float> spelling_log_probs)
    : spelling_rows(spelling_rows), spelling_log_probs(spelling_log_probs) {
  require(len(spelling_rows) == NUM_BYTE_VALUES * NUM_BYTE_VALUES);
  require_within(spelling_rows, 0, len(spelling_log_probs) / NUM_BYTE_VALUES);
  require(0 <= end_id && end_id < len(ids) && ids[end_id] == NONE);
  words.reserve(len(ids));
  vector<u8> padded(vocabulary.size() + HashedWord::MIN_READABLE_BYTES);
  std::ranges::copy(vocabulary, padded.begin());
  In<u8> rest = In<u8>(padded).first(vocabulary.size());

  // The words are added in batches, so that the waits for their slots overlap.
  std::array<HashedWord, 64> batch;
  for (i64 first_line = 0; first_line < len(ids); first_line += len(batch)) {
    const i64 batch_size = min(len(batch), len(ids) - first_line);
    for (i64 i = 0; i < batch_size; ++i) {
      const size_t tab = as_text(rest).find('\t');
      const size_t line_end = as_text(rest).find('\n');
      require(tab < line_end && line_end != Text::npos);
      const bool is_end = first_line + i == end_id;
      batch[i] = HashedWord(is_end ? rest.subspan(line_end, 1) : rest.first(tab));
      words.prefetch_slot(batch[i]);
      rest = rest.subspan(line_end + 1);
    }
    for (i64 i = 0; i < batch_size; ++i) {
      const i64 line = first_line + i;
      add_word(batch[i], line == end_id ? i32(end_id) : ids[line]);
    }
  }
}

inline void WordEncoder::add_word(const HashedWord& word, i32 id) {
  // A word that is listed twice keeps its first id.
  if (id == NONE || words.find(word) != NONE) {
    return;
  }
  const i64 index = words.add_new(word);
  if (id == index && later_ids.empty()) {
    ++num_in_order;
  } else {
    later_ids.push_back(id);
  }
}

inline i32 WordEncoder::id_at(i64 index) const {
  return index < num_in_order ? i32(index) : later_ids[index - num_in_order];
}

// The spelling model sees two line feeds before a word, and predicts one after it.
inline i32 WordEncoder::encode_unknown(const HashedWord& word) const {
  double log_prob = 0;
  if (word.size > MAX_SPELT_BYTES) {
    log_prob = -std::log(double(NUM_BYTE_VALUES)) * double(word.size + 1);
  } else {
    i64 previous_pair = ('\n' << 8) | '\n';
    for (i64 i = 0; i <= word.size; ++i) {
      const i64 byte = i < word.size ? word.start[i] : '\n';
      log_prob += spelling_log_probs[spelling_rows[previous_pair] * NUM_BYTE_VALUES + byte];
      previous_pair = ((previous_pair & 0xFF) << 8) | byte;
    }
  }
  // The sign bit is forced on, so that the id is negative whatever the stored model holds.
  return std::bit_cast<i32>(-std::abs(float(log_prob)));
}

vector<i32> WordEncoder::encode(In<u8> text) const {
  vector<i32> ids;
  ids.reserve(len(text) / 4 + 8);  // enough for ordinary prose
  words.for_each_batch(text, [&](In<HashedWord> batch) {
    ids.resize(ids.size() + batch.size());
    const Out<i32> batch_ids = Out<i32>(ids).last(batch.size());
    for (i64 i = 0; i < len(batch); ++i) {
      const i64 index = words.find(batch[i]);
      batch_ids[i] = index == NONE ? encode_unknown(batch[i]) : id_at(index);
    }
  });
  return ids;
}

i64 WordEncoder::find_id(Text word) const {
  const i64 index = words.find(word);
  return index == NONE || word == "\n" ? NONE : id_at(index);
}

}  // namespace NCE_ISA
