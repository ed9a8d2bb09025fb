#include "classifier/dictionary.h"

#include <cmath>

#include "text/fnv.h"

namespace NCE_ISA {
namespace {

// The size of a `FeatureReader`'s batch: in terms for the current format, or else in bytes of text.
constexpr i64 BATCH_TERMS = 256;
constexpr i64 BATCH_BYTES = 1024;
// In a text's number of features, which sets its scale, a character n-gram counts as this much. Its
// row still has the whole weight of its word.
constexpr float FEATURES_PER_NGRAM = 0.125F;

constexpr Text FASTTEXT_END = "</s>";
constexpr u64 FASTTEXT_NGRAM_MULTIPLIER = 116049371;  // for hashing n-grams of words

constexpr i64 MAX_NGRAM_LENGTH = 100;  // It only bounds what a stored model may ask for.
constexpr i64 SEEN_TERM_BITS = 13;     // of an index into `seen_terms`

bool continues_character(char byte) { return (byte & 0xC0) == 0x80; }

}  // namespace

Dictionary::Dictionary(const Alphabet* alphabet, In<u8> listed_words, In<i32> kept_buckets,
                       bool keeps_all, const Settings& given)
    : alphabet(alphabet), settings(given) {
  const i64 num_buckets = settings.num_buckets;
  if (num_buckets == 0) {
    settings.max_ngram = 0;
    settings.word_ngrams = 1;
  }
  require(num_buckets >= 0 && (alphabet == nullptr || num_buckets == NUM_BUCKETS));
  require(settings.max_ngram <= MAX_NGRAM_LENGTH);
  require(settings.word_ngrams > 0 && settings.word_ngrams <= MAX_NGRAM_LENGTH);
  require(settings.reference_length >= 0);

  Text rest = as_text(listed_words);
  while (!rest.empty()) {
    const size_t end = min(rest.find('\n'), rest.size() - 1);
    const i64 number = fasttext_words.size();
    require(end > 0 && fasttext_words.find_or_add(rest.substr(0, end)) == number,
            "a word is empty or comes twice");
    rest.remove_prefix(end + 1);
  }
  const i64 num_words = fasttext_words.size();
  require(num_words + num_buckets <= INT32_MAX);
  num_rows = num_words + (keeps_all ? num_buckets : len(kept_buckets));
  if (keeps_all) {
    return;
  }

  require_within(kept_buckets, 0, num_buckets);
  bucket_bitmaps.resize(num_buckets / 32 + 1);
  for (i64 index = 0; index < len(kept_buckets); ++index) {
    const i32 bucket = kept_buckets[index];
    require(index == 0 || kept_buckets[index - 1] < bucket);
    u64& bitmap = bucket_bitmaps[bucket / 32];
    if (bitmap == 0) {
      bitmap = u64(num_words + index) << 32;
    }
    bitmap |= u64{1} << (bucket % 32);
  }
}

// This and the next function run for every word, so they are flattened to inline `resize`.
[[gnu::flatten]] void Dictionary::replace_by_rows(vector<WeightedRow>& buckets, i64 first) const {
  const Out<WeightedRow> entries = Out<WeightedRow>(buckets).subspan(first);
  if (bucket_bitmaps.empty()) {
    for (WeightedRow& entry : entries) {
      entry.row += i32(fasttext_words.size());
    }
    return;
  }
  const u64* bitmaps = bucket_bitmaps.data();
  for (const WeightedRow entry : entries) {
    prefetch(&bitmaps[entry.row >> 5]);
  }
  // A bucket's row is its bitmap's first row plus the number of bits that are set below its bit.
  i64 num_kept = 0;
  for (const WeightedRow entry : entries) {
    const u64 bitmap = bitmaps[entry.row >> 5];
    const u64 bit = u64{1} << (entry.row & 31);
    // The entry is always written, and kept only if it has a row. That saves a branch.
    entries[num_kept] = {i32(bitmap >> 32) + std::popcount(bitmap & (bit - 1)), entry.weight};
    num_kept += i64{(bitmap & bit) != 0};
  }
  buckets.resize(first + num_kept);
}

[[gnu::flatten]] Dictionary::WordFacts Dictionary::append_buckets(u64 hash, Text spelling,
                                                                  float weight,
                                                                  vector<WeightedRow>& to) const {
  // The word in lower case, between < and >. Its last character can run a little over the limit.
  std::array<i32, MAX_WORD_BYTES + 6> codes;
  i64 length = 0;
  codes[length++] = '<';
  bool has_letters = false;
  bool has_digits = false;
  for (i64 offset = 0; offset < len(spelling);) {
    const Alphabet::Character character = alphabet->character_at(spelling, offset);
    has_letters |= character.is_letter();
    has_digits |= is_digit(character.code);
    if (character.kind() == Alphabet::IN_WORD) {
      codes[length++] = character.lower_case();
    }
    offset += character.size;
  }
  // Ordinary texts have numbers and identifiers that no model knows, so those count for little.
  const i64 num_characters = has_digits ? 1 : max<i64>(length - 1, 1);
  // A character that is a word by itself has no n-grams.
  if (length > 1) {
    codes[length++] = '>';
  }

  const i64 min_ngram = settings.min_ngram;
  const i64 max_ngram = settings.max_ngram;
  const i64 first_ngram = len(to) + 1;
  to.resize(first_ngram + length * max_ngram);
  to[first_ngram - 1] = {word_bucket(hash), weight};
  i64 end = first_ngram;
  // No n-gram starts at the closing bracket.
  for (i64 first = 0; first + 1 < length && max_ngram > 0; ++first) {
    u64 ngram = 0;
    for (i64 size = 1; size <= min(max_ngram, length - first); ++size) {
      ngram = extend_hash(ngram, codes[first + size - 1]);
      if (size >= min_ngram) {
        to[end++] = {ngram_bucket(ngram), weight};
      }
    }
  }
  to.resize(end);
  return {.num_features = FEATURES_PER_NGRAM * float(end - first_ngram),
          .num_characters = float(num_characters),
          .known_characters = 0,
          .has_letters = has_letters};
}

// A word that has a row is known in full. Any other is known by the square of the fraction of its
// n-grams that have rows, because even gibberish has the short ones.
Dictionary::WordFacts Dictionary::append_word_rows(u64 hash, Text spelling, float weight,
                                                   vector<WeightedRow>& rows) const {
  if (alphabet == nullptr) {
    return append_fasttext_word_rows(spelling, weight, rows);
  }
  const i64 first = len(rows);
  WordFacts facts = append_buckets(hash, spelling, weight, rows);
  const i64 num_buckets = len(rows) - first;
  const i32 whole_word_bucket = word_bucket(hash);
  const bool has_whole_word_row =
      bucket_bitmaps.empty() ||
      ((bucket_bitmaps[whole_word_bucket / 32] >> (whole_word_bucket % 32)) & 1) != 0;
  replace_by_rows(rows, first);
  const float known_fraction = float(len(rows) - first) / float(num_buckets);
  facts.known_characters =
      facts.num_characters * (has_whole_word_row ? 1 : known_fraction * known_fraction);
  return facts;
}

// fastText hashes each character n-gram of the word with < and > around it.
Dictionary::WordFacts Dictionary::append_fasttext_word_rows(Text word, float weight,
                                                            vector<WeightedRow>& rows) const {
  const i64 first_row = len(rows);
  if (settings.max_ngram > 0 && word != FASTTEXT_END) {
    const std::string spelling = '<' + std::string(word) + '>';
    const char* start = spelling.data();
    const char* end = start + spelling.size();
    for (const char* first = start; first < end; ++first) {
      if (continues_character(*first)) {
        continue;
      }
      u32 hash = FNV_BASIS;
      const char* next = first;
      for (i64 size = 1; size <= settings.max_ngram && next < end; ++size) {
        do {
          hash = extend_fnv(hash, *next++);
        } while (continues_character(*next));
        const bool is_only_a_bracket = size == 1 && (first == start || next == end);
        if (size >= settings.min_ngram && !is_only_a_bracket) {
          rows.push_back({i32(hash % u32(settings.num_buckets)), weight});
        }
      }
    }
  }
  replace_by_rows(rows, first_row);
  const i64 whole_word_row = fasttext_words.find(word);
  if (whole_word_row != NONE) {
    rows.push_back({i32(whole_word_row), weight});
  }
  return {.num_features = float(len(rows) - first_row),
          .num_characters = 0,
          .known_characters = 0,
          .has_letters = false};
}

FeatureReader::FeatureReader(const Dictionary& dictionary) : dictionary(dictionary) {
  if (dictionary.alphabet == nullptr) {
    return;
  }
  if (dictionary.settings.reference_length > 0) {
    counter.emplace(*dictionary.alphabet, dictionary.settings.word_ngrams > 1);
  } else {
    seen_terms.resize(1 << SEEN_TERM_BITS);
  }
}

void FeatureReader::begin(Text new_text) {
  num_features = 0;
  if (counter) {
    counter->begin(new_text);
    unread_terms = {};
    secret_terms.clear();
    is_secret = false;
    return;
  }
  text = new_text;
  offset = 0;
  num_words = 0;
  previous_hash = 1;
  text_salt += u32(HASH_MULTIPLIER >> 32);
  open_ngrams.clear();
}

bool FeatureReader::next_batch() {
  words.clear();
  rows.clear();
  if (counter) {
    return next_by_proportions();
  }
  if (dictionary.alphabet != nullptr) {
    return next_as_format_6();
  }
  return next_as_fasttext();
}

// fastText takes the mean of the rows. Our sum is scaled as if its rows were at right angles.
float FeatureReader::scale(float word_features) const {
  const float total = num_features + word_features;
  if (dictionary.alphabet == nullptr) {
    return 1 / max(total, 1.0F);
  }
  return 1 / std::sqrt(1 + total);
}

// A term's weight is min(1, its count × reference_length / the text's words). That is about the
// probability that a span of the reference length has the term, and repeating the text does not
// change it. In a text of up to the reference length, every term has a weight of 1.
bool FeatureReader::next_by_proportions() {
  TermCounter& terms = *counter;  // NOLINT(bugprone-unchecked-optional-access)
  if (unread_terms.empty()) {
    // The secret terms of a part follow all its public ones.
    is_secret = !is_secret && !secret_terms.empty();
    if (is_secret) {
      unread_terms = secret_terms;
    } else {
      secret_terms.clear();
      if (!terms.count_part()) {
        return false;
      }
      unread_terms = terms.terms();
    }
  }
  const In<Term> batch = unread_terms.first(min(len(unread_terms), BATCH_TERMS));
  unread_terms = unread_terms.subspan(batch.size());

  const float weight_of_one = float(dictionary.settings.reference_length) / float(terms.num_words);
  words.resize(batch.size());
  rows.resize(batch.size());
  i64 words_found = 0;
  i64 rows_found = 0;
  for (const Term& term : batch) {
    if (!term.is_public && !is_secret) {
      secret_terms.push_back(term);
      continue;
    }
    const float weight = terms.fraction_of_text * min(float(term.count) * weight_of_one, 1.0F);
    num_features += weight;
    // The term is written to both lists and kept in one, which saves a branch.
    words[words_found] = {term.hash, term.spelling, weight};
    rows[rows_found] = {term.bucket(), weight};
    words_found += i64{term.kind == Term::WORD};
    rows_found += i64{term.kind != Term::WORD};
  }
  words.resize(words_found);
  rows.resize(rows_found);
  dictionary.replace_by_rows(rows);
  return true;
}

// Reads a text as models of format 6 do: each distinct term has a weight of 1, and a last feature
// stands for the text's length. Those models depend on every detail of this, even on which terms
// `seen_terms` forgets. An offset beyond the text's length means that all has been read.
bool FeatureReader::next_as_format_6() {
  if (offset > len(text)) {
    return false;
  }
  const auto is_new = [&](u64 hash) {
    const u32 salted = u32(hash >> 19) ^ text_salt;
    return std::exchange(seen_terms[hash >> (64 - SEEN_TERM_BITS)], salted) != salted;
  };
  const bool has_pairs = dictionary.settings.word_ngrams > 1;
  const i64 stop = min(offset + BATCH_BYTES, len(text));
  while (offset < stop) {
    const Word word = dictionary.alphabet->read_word(text, offset);
    if (word.hash == 0) {
      continue;
    }
    const u64 pair = extend_hash(previous_hash, word.hash);
    if (has_pairs && is_new(pair)) {
      rows.push_back({pair_bucket(pair), 1});
    }
    if (is_new(word.hash)) {
      words.push_back({word.hash, word.spelling, 1});
    }
    if (is_new(word.cased_hash)) {
      rows.push_back({word_bucket(word.cased_hash), 1});
    }
    previous_hash = word.hash;
    ++num_words;
  }
  num_features += float(len(words) + len(rows));
  if (offset == len(text)) {
    const u64 length_class = std::bit_width(u64(num_words * num_words));
    rows.push_back({word_bucket(extend_hash(1, length_class)), 1});
    ++offset;
  }
  dictionary.replace_by_rows(rows);
  return true;
}

// In fastText the end of a text is the word </s>, and that word ends a text.
bool FeatureReader::next_as_fasttext() {
  if (offset > len(text)) {
    return false;
  }
  const Dictionary::Settings& settings = dictionary.settings;
  const i64 stop = offset + BATCH_BYTES;
  while (offset < stop && offset <= len(text)) {
    while (offset < len(text) && is_blank(text[offset])) {
      ++offset;
    }
    const i64 start = offset;
    while (offset < len(text) && !is_blank(text[offset])) {
      ++offset;
    }
    const Text word = offset > start ? text.substr(start, offset - start) : FASTTEXT_END;
    if (word == FASTTEXT_END) {
      offset = len(text) + 1;
    }
    if (word.starts_with(LABEL_PREFIX)) {
      continue;
    }

    u64 hash = 1;
    u32 fnv_hash = FNV_BASIS;
    for (const char byte : word) {
      hash = extend_hash(hash, u8(byte));
      fnv_hash = extend_fnv(fnv_hash, byte);
    }
    words.push_back({hash, word, 1});
    if (settings.word_ngrams < 2) {
      continue;
    }

    const auto widened = u64(i64(i32(fnv_hash)));  // fastText keeps it signed.
    for (u64& ngram : open_ngrams) {
      ngram = ngram * FASTTEXT_NGRAM_MULTIPLIER + widened;
      rows.push_back({i32(ngram % settings.num_buckets), 1});
    }
    open_ngrams.push_back(widened);
    if (len(open_ngrams) == settings.word_ngrams) {
      open_ngrams.erase(open_ngrams.begin());
    }
  }
  dictionary.replace_by_rows(rows);
  num_features += float(len(rows));
  return true;
}

vector<float> measure_coverage(const Dictionary& dictionary, const Texts& texts) {
  FeatureReader reader(dictionary);
  vector<WeightedRow> rows;
  vector<float> result;
  for (i64 index = 0; index < texts.size(); ++index) {
    Coverage coverage;
    reader.begin(texts[index]);
    while (reader.next_batch()) {
      for (const auto& [hash, spelling, weight] : reader.words) {
        rows.clear();
        coverage.add(dictionary.append_word_rows(hash, spelling, 1, rows), weight);
      }
    }
    result.push_back(coverage.by_words_with_letters());
    result.push_back(coverage.by_all_words());
  }
  return result;
}

void count_buckets(const Dictionary& dictionary, const Texts& texts, In<i64> chosen, In<u32> groups,
                   Out<u32> cells, Out<u32> secret_cells) {
  constexpr u32 TAG_MASK = (1U << COUNT_SHIFT) - 1;
  constexpr u32 MAX_COUNT = UINT32_MAX >> COUNT_SHIFT;
  require(dictionary.alphabet != nullptr && len(groups) == len(chosen));
  require(len(cells) == dictionary.num_rows && len(secret_cells) == dictionary.num_rows);
  FeatureReader reader(dictionary);
  for (i64 index = 0; index < len(chosen); ++index) {
    const u32 group_tag = 1 + groups[index] % TAG_MASK;
    reader.read_all(texts[chosen[index]], [&](In<WeightedRow> buckets, bool is_secret) {
      u32* table = is_secret ? secret_cells.data() : cells.data();
      for (const WeightedRow bucket : buckets) {
        prefetch(&table[bucket.row]);
      }
      for (const WeightedRow bucket : buckets) {
        const u32 cell = table[bucket.row];
        const u32 count = (cell >> COUNT_SHIFT) + u32{(cell & TAG_MASK) != group_tag};
        table[bucket.row] = min(count, MAX_COUNT) << COUNT_SHIFT | group_tag;
      }
    });
  }
}

}  // namespace NCE_ISA
