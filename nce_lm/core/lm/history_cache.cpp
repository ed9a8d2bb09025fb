#include "lm/history_cache.h"

#include <cfloat>
#include <cmath>

#include "simd/bytes.h"

namespace NCE_ISA {
namespace {

// Stored models depend on these constants, on those in the header, and on the formulas for the
// votes. They were chosen on `japanese`, `prose` and `ptb`, where nearby values do nearly as well.

// A token this far back has a recency of one half.
constexpr float HALF_VOTE_DISTANCE = 40;
// A word of this frequency has half the vote of a very rare one.
constexpr float HALF_VOTE_FREQUENCY = 5e-4F;
constexpr i64 MAX_MATCH_LENGTH = 16;

constexpr i64 WORDS_MARGIN = CACHE_LINE_FLOATS;
static_assert(HISTORY_CACHE_SIZE % LANES == 0);

// The factor for each distance, from HISTORY_CACHE_SIZE down to 1, which is the order of the text.
alignas(CACHE_LINE_BYTES) constexpr std::array<float, HISTORY_CACHE_SIZE> RECENCIES = [] {
  std::array<float, HISTORY_CACHE_SIZE> recencies{};
  for (i64 distance = 1; distance <= HISTORY_CACHE_SIZE; ++distance) {
    recencies[HISTORY_CACHE_SIZE - distance] = 1 / (1 + float(distance) / HALF_VOTE_DISTANCE);
  }
  return recencies;
}();

inline Ints load_ints(const i32* from) {
  Ints numbers;
  std::memcpy(&numbers, from, sizeof numbers);
  return numbers;
}

// Returns how many of the words just before two places are equal, up to MAX_MATCH_LENGTH.
inline i64 count_agreeing_words(const i32* first_end, const i32* second_end) {
  static_assert(MAX_MATCH_LENGTH * sizeof(i32) == BLOCK_BYTES && MAX_MATCH_LENGTH <= WORDS_MARGIN);
  u64 equal_bytes = 0;
  for (i64 i = 0; i < MAX_MATCH_LENGTH; i += LANES) {
    const i64 offset = i - MAX_MATCH_LENGTH;
    const Ints are_equal = load_ints(first_end + offset) == load_ints(second_end + offset);
    equal_bytes |= to_mask(std::bit_cast<ByteFlags>(are_equal)) << (i * sizeof(i32));
  }
  return std::countl_one(equal_bytes) / i64{sizeof(i32)};
}

inline Ints lane_numbers() {
  Ints numbers{};
  for (i32 lane = 0; lane < LANES; ++lane) {
    numbers[lane] = lane;
  }
  return numbers;
}

}  // namespace

float HistoryCache::recency(i64 distance) { return RECENCIES[HISTORY_CACHE_SIZE - distance]; }

void HistoryCache::describe_text(In<i32> ids, In<i64> document_starts, i64 first, i64 count,
                                 CacheEvidence evidence, i64 column_step) {
  require(first >= 0 && first + count <= len(ids));
  const i64 first_loaded = find_history_start(ids, document_starts, first);
  load_words(ids.subspan(first_loaded, first + count - first_loaded));

  // These two are indices in `words`.
  i64 start = WORDS_MARGIN;
  i64 index = WORDS_MARGIN + first - first_loaded;
  auto next_document = std::ranges::upper_bound(document_starts, first);
  for (i64 token = 0; token < count; ++token, ++index) {
    while (next_document != document_starts.end() && *next_document <= first + token) {
      start = index;
      ++next_document;
    }
    const CacheEvidence column = evidence.from(token * column_step);
    select_history(max(start, index - settings.capacity), index, column);
    describe_word(words[index], column);
    if (document_starts.empty() && words[index] == settings.end_id) {
      start = index + 1;
    }
  }
}

void HistoryCache::read_history(In<i32> latest_words, CacheEvidence evidence) {
  const i64 start = find_history_start(latest_words, {}, len(latest_words));
  load_words(latest_words.subspan(start));
  select_history(WORDS_MARGIN, WORDS_MARGIN + len(latest_words) - start, evidence);
}

// Returns the position of the oldest token that the cache holds for the token at `position`.
i64 HistoryCache::find_history_start(In<i32> ids, In<i64> document_starts, i64 position) const {
  const i64 oldest = max<i64>(position - settings.capacity, 0);
  if (!document_starts.empty()) {
    const auto next_document = std::ranges::upper_bound(document_starts, position);
    const bool is_before_documents = next_document == document_starts.begin();
    return is_before_documents ? oldest : std::clamp(*(next_document - 1), oldest, position);
  }
  i64 start = position;
  while (start > oldest && ids[start - 1] != settings.end_id) {
    --start;
  }
  return start;
}

// Copies the words, and computes each one's rarity as 1 / (1 + frequency / HALF_VOTE_FREQUENCY).
void HistoryCache::load_words(In<i32> ids) {
  require_within(ids, INT32_MIN, len(settings.log_unigram));
  const i64 size = WORDS_MARGIN + len(ids);
  if (len(words) < size) {
    words.resize(padded(size));
    rarities.resize(padded(size));
  }
  for (i64 i = 0; i < len(ids); ++i) {
    const i32 word = ids[i] < 0 ? settings.unk_id : ids[i];
    words[WORDS_MARGIN + i] = word;
    rarities[WORDS_MARGIN + i] = settings.log_unigram[word];
  }
  const float log_half_frequency = std::log(HALF_VOTE_FREQUENCY);
  for (i64 i = WORDS_MARGIN; i < size; i += LANES) {
    store(&rarities[i], sigmoid(log_half_frequency - load(&rarities[i])));
  }
}

// Returns the word component's votes of the LANES tokens before `end_index`, with zeros for any
// that come before the history. The history is always read in such steps back from its end, so its
// sums are rounded in the same way wherever it lies in `words`.
inline Floats HistoryCache::word_votes_before(i64 end_index) const {
  const i64 first_index = end_index - LANES;
  const Floats recencies = load(&RECENCIES[HISTORY_CACHE_SIZE - (history_end - first_index)]);
  const Floats votes = recencies * load(&rarities[first_index]);
  if (first_index >= history_start) [[likely]] {
    return votes;
  }
  return lane_numbers() >= i32(history_start - first_index) ? votes : Floats{};
}

// Takes some of `words` as the history, and describes it in the first column of the evidence.
inline void HistoryCache::select_history(i64 start, i64 end, CacheEvidence evidence) {
  history_start = start;
  history_end = end;
  phrase_votes = 0;
  longest_match = 0;
  num_matches = 0;
  const i32 last_word = words[end - 1];
  Floats vote_sums{};
  for (i64 end_index = end; end_index > start; end_index -= LANES) {
    vote_sums += word_votes_before(end_index);
    const i64 first_index = end_index - LANES;
    add_matches(first_index, load_ints(&words[first_index - 1]) == last_word);
  }
  word_votes = reduce_sum(vote_sums);
  *evidence.word_votes() = word_votes;
  *evidence.phrase_votes() = phrase_votes;
  *evidence.longest_match() = float(longest_match);
}

// Adds the matches among the LANES tokens from `first_index` on, with the newest first.
inline void HistoryCache::add_matches(i64 first_index, Ints follows_last_word) {
  constexpr u64 ONE_BIT_FOR_EACH_LANE = 0x1111111111111111;
  u64 flags = to_mask(std::bit_cast<ByteFlags>(follows_last_word)) & ONE_BIT_FOR_EACH_LANE;
  while (flags != 0 && num_matches < MAX_MATCHES) {
    const i64 bit = std::bit_width(flags) - 1;
    flags ^= u64{1} << bit;
    const i64 index = first_index + bit / i64{sizeof(i32)};
    const i64 max_length = index - history_start;
    if (max_length <= 0) {  // The word before this token is not in the history.
      return;
    }
    const i64 length =
        min(count_agreeing_words(&words[index], words.data() + history_end), max_length);
    const float vote = recency(history_end - index) * float(length * length * length);
    matches[num_matches++] = {words[index], vote};
    phrase_votes += vote;
    longest_match = max(longest_match, length);
  }
}

void HistoryCache::describe_word(i32 word, CacheEvidence evidence) const {
  Floats vote_sums{};
  for (i64 end_index = history_end; end_index > history_start; end_index -= LANES) {
    const Ints is_word = load_ints(&words[end_index - LANES]) == word;
    vote_sums += is_word ? word_votes_before(end_index) : Floats{};
  }
  float own_phrase_votes = 0;
  for (i64 match = 0; match < num_matches; ++match) {
    own_phrase_votes += matches[match].word == word ? matches[match].vote : 0;
  }
  // A component with no votes gives 0 / FLT_MIN, which is 0.
  *evidence.word_probs() = reduce_sum(vote_sums) / max(word_votes, FLT_MIN);
  *evidence.phrase_probs() = own_phrase_votes / max(phrase_votes, FLT_MIN);
}

vector<float> compute_cache_evidence(const CacheSettings& settings, In<i32> ids,
                                     In<i64> document_starts, In<i64> positions) {
  vector<float> rows(CacheEvidence::NUM_ROWS * positions.size());
  const auto position_at = [&](i64 token) { return positions[token]; };
  HistoryCache(settings).describe_positions(ids, document_starts, len(positions), position_at,
                                            {{rows.data(), len(positions)}});
  return rows;
}

vector<float> compute_cache_distribution(const CacheSettings& settings, In<i32> latest_words,
                                         float word_weight, float phrase_weight) {
  HistoryCache cache(settings);
  cache.read_history(latest_words, CacheEvidenceBuffer(1));
  vector<float> probs(settings.log_unigram.size());
  cache.for_each_vote(word_weight, phrase_weight,
                      [&](i32 word, float prob) { probs[word] += prob; });
  return probs;
}

}  // namespace NCE_ISA
