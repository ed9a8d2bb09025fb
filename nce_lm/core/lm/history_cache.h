// The history cache, which gives the gate two components that predict a history's own words again.
// "The history cache" in docs/mathematics.md defines it.
//
// Each of the history's latest tokens votes for itself as the next word, and an older token has a
// weaker vote. In a stream, the line ends vote too. The two components weigh the votes in different
// ways:
// - in the *word* component, a token's vote is stronger the rarer its word is;
// - in the *phrase* component, a token votes only if it is a *match*: if the words before it are
//   those that the history now ends with. The more of them agree, the stronger is its vote.
//
// Everything is computed from those tokens alone, with no running state. So training, scoring and
// decoding all get the very same numbers.
#pragma once

#include <array>

#include "simd/matrix.h"

namespace NCE_ISA {

// The latest tokens of a history, which are all that the cache holds. Twice as many lower the bits
// per byte of `prose` by only 0.03%.
constexpr i64 HISTORY_CACHE_SIZE = 512;

// What the cache says of some tokens. It is a view of a matrix of [NUM_ROWS, tokens].
struct CacheEvidence {
  static constexpr i64 NUM_ROWS = 5;

  // These three depend only on each token's history. They are 0 if no token votes.
  float* word_votes() const { return rows[0]; }     // the total of the word component's votes
  float* phrase_votes() const { return rows[1]; }   // that of the phrase component's
  float* longest_match() const { return rows[2]; }  // in words that agree
  // The token's probability under each component.
  float* word_probs() const { return rows[3]; }
  float* phrase_probs() const { return rows[4]; }

  // Returns the view that starts at a later token.
  CacheEvidence from(i64 token) const { return {rows.from(0, token)}; }

  // Makes a token's evidence that of an empty cache.
  void clear_column(i64 token) const {
    for (i64 row = 0; row < NUM_ROWS; ++row) {
      rows[row][token] = 0;
    }
  }

  View rows;
};

// `CacheEvidence` with memory of its own, whose rows are padded.
class CacheEvidenceBuffer : public CacheEvidence {
 public:
  explicit CacheEvidenceBuffer(i64 max_tokens)
      : CacheEvidenceBuffer(Matrix::with_odd_stride(NUM_ROWS, max_tokens)) {}

 private:
  explicit CacheEvidenceBuffer(Matrix matrix) : CacheEvidence{matrix}, storage(std::move(matrix)) {}

  Matrix storage;
};

// What the cache needs to know of a model.
struct CacheSettings {
  In<float> log_unigram;  // [vocabulary]
  i32 end_id;
  i32 unk_id;
  // It is HISTORY_CACHE_SIZE, or else 0 to keep the cache empty, as it is at the start of a line.
  i64 capacity;
};

// Only one thread at a time may use it.
class HistoryCache {
 public:
  explicit HistoryCache(const CacheSettings& settings) : settings(settings) {}

  // Describes `count` tokens of a text, from `first` on. Their evidence goes to every
  // `column_step`th column. An unknown word, whose id is negative, counts as <unk>.
  //
  // If `document_starts` is empty, each line is a history. Otherwise each document is.
  void describe_text(In<i32> ids, In<i64> document_starts, i64 first, i64 count,
                     CacheEvidence evidence, i64 column_step = 1);

  // Does the same for `count` tokens anywhere in the text, of which the ith is at `position_at(i)`.
  // It is quickest where they follow one another.
  template <class PositionAt> void describe_positions(In<i32> ids, In<i64> document_starts,
                                                      i64 count, PositionAt position_at,
                                                      CacheEvidence evidence, i64 column_step = 1) {
    constexpr i64 MAX_RUN_LENGTH = 4096;  // It bounds the words that are loaded at once.
    for (i64 token = 0; token < count;) {
      const i64 max_length = min(count - token, MAX_RUN_LENGTH);
      i64 length = 1;
      while (length < max_length && position_at(token + length) == position_at(token) + length) {
        ++length;
      }
      describe_text(ids, document_starts, position_at(token), length,
                    evidence.from(token * column_step), column_step);
      token += length;
    }
  }

  // Takes as its history the words that follow the last line end among these, and describes that
  // history in the first column of the evidence. The next two functions are about that history.
  void read_history(In<i32> latest_words, CacheEvidence evidence);

  // Writes a word's two probabilities to the first column of the evidence.
  void describe_word(i32 word, CacheEvidence evidence) const;

  // Calls `visit(word, prob)` for each vote, where `prob` is what the vote adds to a mixture of the
  // two components with those weights. A word may have several votes.
  template <class Visit>
  void for_each_vote(float word_weight, float phrase_weight, Visit visit) const {
    for (i64 index = history_start; index < history_end; ++index) {
      const float vote = recency(history_end - index) * rarities[index];
      visit(words[index], word_weight * vote / word_votes);
    }
    for (i64 match = 0; match < num_matches; ++match) {
      visit(matches[match].word, phrase_weight * matches[match].vote / phrase_votes);
    }
  }

 private:
  // Only this many of the latest matches vote. More gain nothing.
  static constexpr i64 MAX_MATCHES = 16;

  struct Match {
    i32 word;
    float vote;
  };

  static float recency(i64 distance);

  i64 find_history_start(In<i32> ids, In<i64> document_starts, i64 position) const;
  void load_words(In<i32> ids);
  void select_history(i64 start, i64 end, CacheEvidence evidence);
  void add_matches(i64 first_index, Ints follows_last_word);
  Floats word_votes_before(i64 end_index) const;

  CacheSettings settings;

  // Some words of a text, after a margin that lets a vector be loaded across their start.
  vector<i32> words;
  AlignedFloats rarities;  // of those words

  // The history in hand, as indices in `words`, and its votes.
  i64 history_start = 0;
  i64 history_end = 0;
  float word_votes = 0;
  float phrase_votes = 0;
  i64 longest_match = 0;
  i64 num_matches = 0;
  std::array<Match, MAX_MATCHES> matches{};
};

// Returns the `CacheEvidence` of the tokens at some positions of a text, as [NUM_ROWS, positions].
// It is quickest if the positions are in order. `document_starts` is as for `describe_text`.
vector<float> compute_cache_evidence(const CacheSettings& settings, In<i32> ids,
                                     In<i64> document_starts, In<i64> positions);

// Returns every word's probability after a history, under a mixture of the two components with
// those weights. `latest_words` is as for `read_history`.
vector<float> compute_cache_distribution(const CacheSettings& settings, In<i32> latest_words,
                                         float word_weight, float phrase_weight);

}  // namespace NCE_ISA
