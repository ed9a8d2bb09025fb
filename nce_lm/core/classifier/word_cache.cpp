#include "classifier/word_cache.h"

namespace NCE_ISA {
namespace {

// Bounds on the cache: the floats in all its sums, and its slots.
constexpr i64 MAX_CACHED_NUMBERS = 1 << 21;
constexpr i64 MAX_CACHED_WORDS = 1 << 16;

}  // namespace

WordCache::WordCache(const Dictionary& dictionary, const InputTable& table, i64 dim)
    : dictionary(dictionary),
      table(table),
      dim(dim),
      num_slots(
          i64(std::bit_floor(u64(std::clamp<i64>(MAX_CACHED_NUMBERS / dim, 1, MAX_CACHED_WORDS))))),
      entries(num_slots + FeatureReader::MAX_BATCH_WORDS),
      sum_storage(len(entries) * padded(dim)),
      sums{sum_storage.data(), padded(dim)},
      word_entries(FeatureReader::MAX_BATCH_WORDS),
      new_words(FeatureReader::MAX_BATCH_WORDS),
      row_offsets(FeatureReader::MAX_BATCH_WORDS + 1),
      fasttext_ngrams(dictionary.settings.min_ngram, dictionary.settings.max_ngram,
                      dictionary.settings.num_buckets) {}

void WordCache::prefetch_words(In<Word> words) const {
  for (const Word& word : words) {
    const i64 slot = find_slot(word.hash);
    prefetch(&entries[slot]);
    prefetch_row(sums[slot], min(dim, 2 * CACHE_LINE_FLOATS));
  }
}

void WordCache::add_words(In<Word> words, float* to, Totals& totals) {
  require(len(words) <= FeatureReader::MAX_BATCH_WORDS);
  find_entries(words);
  if (dictionary.alphabet == nullptr) {
    list_fasttext_rows_of_new_words(words);
  } else {
    list_rows_of_new_words(words);
  }
  sum_new_words();

  const In<WeightedRow> found = In<WeightedRow>(word_entries).first(words.size());
  for (i64 column = 0; column < dim; column += LANES) {
    Floats sum = load(to + column);
    for (const auto [entry, weight] : found) {
      sum += weight * load(sums[entry] + column);
    }
    store(to + column, sum);
  }
  Totals new_totals = totals;  // The compiler can keep a copy in registers.
  for (const auto [entry, weight] : found) {
    new_totals.num_features += weight * entries[entry].facts.num_features;
    new_totals.coverage.add(entries[entry].facts, weight);
  }
  totals = new_totals;
  keep_new_words();
}

// Fills `word_entries` and `new_words`. Nothing branches on whether a word is new.
void WordCache::find_entries(In<Word> words) {
  for (i64 index = 0; index < len(words); ++index) {
    word_entries[index] = {i32(find_slot(words[index].hash)), words[index].weight};
  }
  const auto is_new = [&](i64 index) {
    return entries[word_entries[index].row].hash != words[index].hash;
  };
  num_new = select_indices(len(words), is_new, new_words.data());
  for (i64 i = 0; i < num_new; ++i) {
    word_entries[new_words[i]].row = i32(num_slots + i);
    entries[num_slots + i].hash = words[new_words[i]].hash;
  }
}

void WordCache::list_rows_of_new_words(In<Word> words) {
  rows.clear();
  for (i64 i = 0; i < num_new; ++i) {
    const Word& word = words[new_words[i]];
    entries[num_slots + i].facts = dictionary.append_buckets(word.hash, word.spelling, 1, rows);
    row_offsets[i + 1] = len(rows);
  }
  bucket_offsets.assign(row_offsets.begin(), row_offsets.begin() + num_new + 1);
  dictionary.replace_by_rows(rows, 0, Out<i64>(row_offsets).subspan(1, num_new));
  for (i64 i = 0; i < num_new; ++i) {
    Entry& entry = entries[num_slots + i];
    dictionary.measure_known_part(entry.hash, bucket_offsets[i + 1] - bucket_offsets[i],
                                  row_offsets[i + 1] - row_offsets[i], entry.facts);
  }
}

// A word's own row, if it has one, is not listed with the others, but in `whole_word_rows`.
void WordCache::list_fasttext_rows_of_new_words(In<Word> words) {
  const bool has_ngrams =
      dictionary.settings.max_ngram >= max<i64>(dictionary.settings.min_ngram, 1);
  const Out<i64> ends = Out<i64>(row_offsets).subspan(1, num_new);
  hashed_words.resize(num_new);
  fasttext_ngrams.clear();
  for (i64 i = 0; i < num_new; ++i) {
    // A `FeatureReader` has left room after the word.
    const Text word = words[new_words[i]].spelling;
    hashed_words[i] = HashedWord({reinterpret_cast<const u8*>(word.data()), word.size()});
    dictionary.fasttext_words.prefetch_slot(hashed_words[i]);
    if (has_ngrams) {
      fasttext_ngrams.add_word(word);
    }
  }
  if (has_ngrams) {
    fasttext_ngrams.list_buckets(rows, ends);
    // The end of a text has no n-grams, and is always the last word.
    if (num_new > 0 && hashed_words.back().text() == FASTTEXT_END) {
      std::fill(rows.begin() + row_offsets[num_new - 1], rows.end(), WeightedRow{});
    }
    dictionary.replace_by_rows(rows, 0, ends);
  }
  whole_word_rows.resize(num_new);
  for (i64 i = 0; i < num_new; ++i) {
    const i64 row = dictionary.fasttext_words.find(hashed_words[i]);
    whole_word_rows[i] = i32(row);
    const i64 num_rows = row_offsets[i + 1] - row_offsets[i] + i64{row != NONE};
    entries[num_slots + i].facts = {.num_features = float(num_rows)};
  }
}

void WordCache::sum_new_words() {
  std::visit(
      [&](const auto& input_table) {
        const In<WeightedRow> all_rows = rows;
        input_table.prefetch_weighted_rows(all_rows);
        for (i64 i = 0; i < num_new; ++i) {
          float* sum = sums[num_slots + i];
          fill(sum, dim);
          const i64 num_rows = row_offsets[i + 1] - row_offsets[i];
          input_table.add_loaded_rows(all_rows.subspan(row_offsets[i], num_rows), sum);
        }
        for (i64 i = 0; i < len(whole_word_rows); ++i) {
          if (whole_word_rows[i] != NONE) {
            const WeightedRow row{whole_word_rows[i], 1};
            input_table.add_loaded_rows({&row, 1}, sums[num_slots + i]);
          }
        }
      },
      table);
}

void WordCache::keep_new_words() {
  for (i64 entry = num_slots; entry < num_slots + num_new; ++entry) {
    const i64 slot = find_slot(entries[entry].hash);
    entries[slot] = entries[entry];
    copy(sums[slot], sums[entry], dim);
  }
}

}  // namespace NCE_ISA
