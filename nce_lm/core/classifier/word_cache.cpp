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
      row_offsets(FeatureReader::MAX_BATCH_WORDS + 1) {}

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
    spell_new_words_as_fasttext(words);
  } else {
    spell_new_words(words);
  }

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

template <class GetRows> void WordCache::sum_new_words(GetRows get_rows) {
  std::visit(
      [&](const auto& input_table) {
        for (i64 i = 0; i < num_new; ++i) {
          input_table.prefetch_weighted_rows(get_rows(i));
        }
        for (i64 i = 0; i < num_new; ++i) {
          float* sum = sums[num_slots + i];
          fill(sum, dim);
          input_table.add_loaded_rows(get_rows(i), sum);
        }
      },
      table);
}

// This and the next function fill in the new words' entries and sums.
void WordCache::spell_new_words(In<Word> words) {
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
  sum_new_words([&](i64 i) {
    return In<WeightedRow>(rows).subspan(row_offsets[i], row_offsets[i + 1] - row_offsets[i]);
  });
}

void WordCache::spell_new_words_as_fasttext(In<Word> words) {
  if (num_new == 0) {
    return;
  }
  fasttext_speller.clear();
  for (i64 i = 0; i < num_new; ++i) {
    fasttext_speller.add_word(words[new_words[i]].spelling);
  }
  fasttext_speller.find_rows();
  for (i64 i = 0; i < num_new; ++i) {
    entries[num_slots + i].facts.num_features = float(len(fasttext_speller.get_rows(i)));
  }
  sum_new_words([&](i64 i) { return fasttext_speller.get_rows(i); });
}

void WordCache::keep_new_words() {
  for (i64 entry = num_slots; entry < num_slots + num_new; ++entry) {
    const i64 slot = find_slot(entries[entry].hash);
    entries[slot] = entries[entry];
    copy(sums[slot], sums[entry], dim);
  }
}

}  // namespace NCE_ISA
