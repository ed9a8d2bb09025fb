#include "dictionary.h"

#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 BATCH_TERMS = 256;
constexpr i64 BATCH_BYTES = 1024;
constexpr float NGRAM_SHARE = 0.125F;  // A character n-gram counts as this much of a term.

constexpr Text FASTTEXT_END = "</s>";
constexpr uint32_t FNV_BASIS = 2166136261;

// fastText's version of FNV-1a, which takes bytes as signed.
uint32_t extend_fnv(uint32_t hash, char byte) { return (hash ^ uint32_t(int8_t(byte))) * 16777619; }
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
  require(num_buckets >= 0 && (alphabet == nullptr || num_buckets == BUCKETS));
  require(settings.max_ngram <= 100 && settings.word_ngrams > 0 && settings.word_ngrams <= 100);
  require(settings.reference_length >= 0);

  Text rest = text_of(listed_words);
  while (!rest.empty()) {
    const size_t end = min(rest.find('\n'), rest.size() - 1);
    const i64 number = fasttext_words.size();
    require(end > 0 && fasttext_words.add(rest.substr(0, end)) == number,
            "a word is empty or comes twice");
    rest.remove_prefix(end + 1);
  }
  const i64 num_words = fasttext_words.size();
  require(num_words + num_buckets <= INT32_MAX);
  num_rows = num_words + (keeps_all ? num_buckets : len(kept_buckets));
  if (keeps_all) return;

  require_within(kept_buckets, 0, num_buckets);
  bucket_groups.resize(num_buckets / 32 + 1);
  for (i64 index = 0; index < len(kept_buckets); ++index) {
    const i32 bucket = kept_buckets[index];
    require(index == 0 || kept_buckets[index - 1] < bucket);
    u64& group = bucket_groups[bucket / 32];
    if (group == 0) group = u64(num_words + index) << 32;
    group |= u64{1} << (bucket % 32);
  }
}

void Dictionary::look_up(vector<WeightedRow>& buckets, i64 first) const {
  const Out<WeightedRow> entries = Out<WeightedRow>(buckets).subspan(first);
  if (bucket_groups.empty()) {
    for (WeightedRow& entry : entries) entry.row += i32(fasttext_words.size());
    return;
  }
  const u64* groups = bucket_groups.data();
  for (const WeightedRow entry : entries) prefetch(&groups[entry.row >> 5]);
  i64 num_kept = 0;
  for (const WeightedRow entry : entries) {
    const u64 group = groups[entry.row >> 5];
    const u64 bit = u64{1} << (entry.row & 31);
    // The entry is always written, and kept only if it has a row. That saves a branch.
    entries[num_kept] = {i32(group >> 32) + std::popcount(group & (bit - 1)), entry.weight};
    num_kept += i64{(group & bit) != 0};
  }
  buckets.resize(first + num_kept);
}

Dictionary::WordFacts Dictionary::append_buckets(u64 hash, Text spelling, float weight,
                                                 vector<WeightedRow>& to) const {
  std::array<i32, MAX_WORD_BYTES + 6> codes;
  i64 length = 0;
  codes[length++] = '<';
  bool has_letters = false;
  bool has_digits = false;
  for (i64 place = 0; place < len(spelling);) {
    const Alphabet::Character character = alphabet->character_at(spelling, place);
    has_letters |= character.is_letter();
    has_digits |= is_digit(character.code);
    if (character.kind() == Alphabet::IN_WORD) codes[length++] = character.lower_case();
    place += character.size;
  }
  // Ordinary texts have numbers and identifiers that no model knows, so those count for little.
  const i64 num_characters = has_digits ? 1 : max<i64>(length - 1, 1);
  // A character that is a word by itself has no n-grams.
  if (length > 1) codes[length++] = '>';

  const i64 min_ngram = settings.min_ngram;
  const i64 max_ngram = settings.max_ngram;
  const i64 first_ngram = len(to) + 1;
  to.resize(first_ngram + length * max_ngram);
  to[first_ngram - 1] = {word_bucket(hash), weight};
  i64 end = first_ngram;
  for (i64 first = 0; first + 1 < length && max_ngram > 0; ++first) {
    u64 ngram = 0;
    for (i64 size = 1; size <= min(max_ngram, length - first); ++size) {
      ngram = extend_hash(ngram, codes[first + size - 1]);
      if (size >= min_ngram) to[end++] = {ngram_bucket(ngram), weight};
    }
  }
  to.resize(end);
  return {NGRAM_SHARE * float(end - first_ngram), float(num_characters), 0, has_letters};
}

// A word that has a row is known in full. Any other is known by the square of the share of its
// n-grams that have rows, because even gibberish has the short ones.
Dictionary::WordFacts Dictionary::spell(u64 hash, Text spelling, float weight,
                                        vector<WeightedRow>& rows) const {
  if (alphabet == nullptr) return spell_as_fasttext(spelling, weight, rows);
  const i64 first = len(rows);
  WordFacts facts = append_buckets(hash, spelling, weight, rows);
  const i64 num_buckets = len(rows) - first;
  const i32 own_bucket = word_bucket(hash);
  const bool has_own_row =
      bucket_groups.empty() || (bucket_groups[own_bucket / 32] >> (own_bucket % 32) & 1) != 0;
  look_up(rows, first);
  const float share = float(len(rows) - first) / float(num_buckets);
  facts.known_characters = facts.num_characters * (has_own_row ? 1 : share * share);
  return facts;
}

Dictionary::WordFacts Dictionary::spell_as_fasttext(Text word, float weight,
                                                    vector<WeightedRow>& rows) const {
  const i64 first_row = len(rows);
  if (settings.max_ngram > 0 && word != FASTTEXT_END) {
    const std::string spelling = '<' + std::string(word) + '>';
    const char* start = spelling.data();
    const char* end = start + spelling.size();
    for (const char* first = start; first < end; ++first) {
      if (continues_character(*first)) continue;
      uint32_t hash = FNV_BASIS;
      const char* place = first;
      for (i64 size = 1; size <= settings.max_ngram && place < end; ++size) {
        do hash = extend_fnv(hash, *place++);
        while (continues_character(*place));
        const bool is_only_a_bracket = size == 1 && (first == start || place == end);
        if (size >= settings.min_ngram && !is_only_a_bracket)
          rows.push_back({i32(hash % uint32_t(settings.num_buckets)), weight});
      }
    }
  }
  look_up(rows, first_row);
  const i64 own_row = fasttext_words.find(word);
  if (own_row != NONE) rows.push_back({i32(own_row), weight});
  return {float(len(rows) - first_row), 0, 0, false};
}

FeatureReader::FeatureReader(const Dictionary& dictionary) : dictionary(dictionary) {
  if (dictionary.alphabet == nullptr) return;
  if (dictionary.settings.reference_length > 0) {
    counter.emplace(*dictionary.alphabet, dictionary.settings.word_ngrams > 1);
  } else {
    seen_terms.resize(1 << 13);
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
  place = 0;
  num_words = 0;
  previous_hash = 1;
  text_mark += uint32_t(GOLDEN >> 32);
  open_ngrams.clear();
}

bool FeatureReader::next_batch() {
  words.clear();
  rows.clear();
  if (counter) return next_by_proportions();
  if (dictionary.alphabet != nullptr) return next_as_format_6();
  return next_as_fasttext();
}

// fastText takes the mean of the rows. Our sum is scaled as if its rows were at right angles.
float FeatureReader::scale(float word_features) const {
  const float total = num_features + word_features;
  if (dictionary.alphabet == nullptr) return 1 / max(total, 1.0F);
  return 1 / std::sqrt(1 + total);
}

// A term's weight is min(1, its count × reference_length / the text's words). That is about the
// chance that a stretch of the reference length has the term, and repeating the text does not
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
      if (!terms.count_part()) return false;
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
    const float weight = terms.share_of_text * min(float(term.count) * weight_of_one, 1.0F);
    num_features += weight;
    // The term is written to both lists and kept in one, which saves a branch.
    words[words_found] = {term.hash, term.spelling, weight};
    rows[rows_found] = {term.bucket(), weight};
    words_found += i64{term.kind == Term::WORD};
    rows_found += i64{term.kind != Term::WORD};
  }
  words.resize(words_found);
  rows.resize(rows_found);
  dictionary.look_up(rows);
  return true;
}

// Stored models depend on every detail of this, even on which terms `seen_terms` forgets.
bool FeatureReader::next_as_format_6() {
  if (place > len(text)) return false;
  const auto is_new = [&](u64 hash) {
    const uint32_t marked = uint32_t(hash >> 19) ^ text_mark;
    return std::exchange(seen_terms[hash >> 51], marked) != marked;
  };
  const bool has_pairs = dictionary.settings.word_ngrams > 1;
  const i64 stop = min(place + BATCH_BYTES, len(text));
  while (place < stop) {
    const Word word = dictionary.alphabet->read_word(text, place);
    if (word.hash == 0) continue;
    const u64 pair = extend_hash(previous_hash, word.hash);
    if (has_pairs && is_new(pair)) rows.push_back({pair_bucket(pair), 1});
    if (is_new(word.hash)) words.push_back({word.hash, word.spelling, 1});
    if (is_new(word.cased_hash)) rows.push_back({word_bucket(word.cased_hash), 1});
    previous_hash = word.hash;
    ++num_words;
  }
  num_features += float(len(words) + len(rows));
  if (place == len(text)) {
    const u64 length_class = std::bit_width(u64(num_words * num_words));
    rows.push_back({word_bucket(extend_hash(1, length_class)), 1});
    ++place;
  }
  dictionary.look_up(rows);
  return true;
}

// In fastText the end of a text is the word </s>, and that word ends a text.
bool FeatureReader::next_as_fasttext() {
  if (place > len(text)) return false;
  const Dictionary::Settings& settings = dictionary.settings;
  const i64 stop = place + BATCH_BYTES;
  while (place < stop && place <= len(text)) {
    while (place < len(text) && is_blank(text[place])) ++place;
    const i64 start = place;
    while (place < len(text) && !is_blank(text[place])) ++place;
    const Text word = place > start ? text.substr(start, place - start) : FASTTEXT_END;
    if (word == FASTTEXT_END) place = len(text) + 1;
    if (word.starts_with(LABEL_PREFIX)) continue;

    u64 hash = 1;
    uint32_t fnv_hash = FNV_BASIS;
    for (const char byte : word) {
      hash = extend_hash(hash, u8(byte));
      fnv_hash = extend_fnv(fnv_hash, byte);
    }
    words.push_back({hash, word, 1});
    if (settings.word_ngrams < 2) continue;

    const auto widened = u64(i64(i32(fnv_hash)));  // fastText keeps it signed.
    for (u64& ngram : open_ngrams) {
      ngram = ngram * 116049371 + widened;
      rows.push_back({i32(ngram % settings.num_buckets), 1});
    }
    open_ngrams.push_back(widened);
    if (len(open_ngrams) == settings.word_ngrams) open_ngrams.erase(open_ngrams.begin());
  }
  dictionary.look_up(rows);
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
        coverage.add(dictionary.spell(hash, spelling, 1, rows), weight);
      }
    }
    result.push_back(coverage.by_words_with_letters());
    result.push_back(coverage.by_all_words());
  }
  return result;
}

void count_buckets(const Dictionary& dictionary, const Texts& texts, In<i64> chosen,
                   In<uint32_t> groups, Out<uint32_t> cells, Out<uint32_t> secret_cells) {
  constexpr uint32_t MARK_MASK = (1U << COUNT_SHIFT) - 1;
  constexpr uint32_t MAX_COUNT = UINT32_MAX >> COUNT_SHIFT;
  require(dictionary.alphabet != nullptr && len(groups) == len(chosen));
  require(len(cells) == dictionary.num_rows && len(secret_cells) == dictionary.num_rows);
  FeatureReader reader(dictionary);
  for (i64 index = 0; index < len(chosen); ++index) {
    const uint32_t mark = 1 + groups[index] % MARK_MASK;
    reader.read_all(texts[chosen[index]], [&](In<WeightedRow> buckets, bool is_secret) {
      uint32_t* table = is_secret ? secret_cells.data() : cells.data();
      for (const WeightedRow bucket : buckets) prefetch(&table[bucket.row]);
      for (const WeightedRow bucket : buckets) {
        const uint32_t cell = table[bucket.row];
        const uint32_t count = (cell >> COUNT_SHIFT) + uint32_t{(cell & MARK_MASK) != mark};
        table[bucket.row] = min(count, MAX_COUNT) << COUNT_SHIFT | mark;
      }
    });
  }
}

}  // namespace NCE_ISA
