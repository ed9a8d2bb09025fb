#include "classifier/dictionary.h"

#include <cmath>

#include "simd/bytes.h"
#include "text/fnv.h"

namespace NCE_ISA {
namespace {

// The size of a `FeatureReader`'s batch: in terms for the current format, or else in bytes of text.
constexpr i64 BATCH_TERMS = 256;
constexpr i64 BATCH_BYTES = 1024;
static_assert(BATCH_BYTES <= FeatureReader::MAX_BATCH_WORDS);
// In a text's number of features, which sets its scale, a character n-gram counts as this much. Its
// row still has the whole weight of its word.
constexpr float FEATURES_PER_NGRAM = 0.125F;

constexpr u64 FASTTEXT_NGRAM_MULTIPLIER = 116049371;  // for hashing n-grams of words

constexpr i64 MAX_NGRAM_LENGTH = 100;  // It only bounds what a stored model may ask for.
constexpr i64 SEEN_TERM_BITS = 13;     // of an index into `seen_terms`

// Returns a mask of the bytes of a block for which `is_blank` holds.
u64 find_blanks(const char* block) {
  return test_block(reinterpret_cast<const u8*>(block), [](const u8* from) {
    const Bytes bytes = load_bytes(from);
    return (bytes == ' ') | (bytes - '\t' <= '\r' - '\t') | (bytes == 0);
  });
}

// Returns a hash by which to cache a word. The 24 bytes from its start must be readable.
u64 hash_padded_word(Text word) {
  const auto piece = [&](i64 offset) {
    return load_u64(word.data() + offset) & mask_of_prefix(min<i64>(len(word), 24), offset);
  };
  u64 hash = mix_hash(mix_hash(mix_hash(piece(0)) + piece(8)) + piece(16));
  for (i64 offset = 24; offset < len(word); offset += 8) {
    hash = mix_hash(hash + load_u64(word.data() + min(offset, len(word) - 8)));
  }
  return mix_hash(hash + word.size());
}

// Calls `visit` for each entry of a list that has LF after each.
template <class Visit> void for_each_entry(In<u8> list, Visit visit) {
  Text rest = as_text(list);
  while (!rest.empty()) {
    const size_t end = min(rest.find('\n'), rest.size() - 1);
    require(end > 0, "a word is empty");
    visit(rest.substr(0, end));
    rest.remove_prefix(end + 1);
  }
}

}  // namespace

Dictionary::Dictionary(const Alphabet* alphabet, In<u8> listed_words, In<u8> listed_labels,
                       In<i32> kept_buckets, bool keeps_all, const Settings& given)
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

  for_each_entry(listed_words, [&](Text word) {
    const i64 number = fasttext_words.size();
    require(fasttext_words.find_or_add(word) == number, "a word comes twice");
  });
  for_each_entry(listed_labels, [&](Text label) {
    if (!label.starts_with(LABEL_PREFIX)) {
      unprefixed_labels.find_or_add(label);
    }
  });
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

void Dictionary::replace_by_rows(vector<WeightedRow>& buckets, i64 first,
                                 Out<i64> boundaries) const {
  constexpr i64 BLOCK_SIZE = 64;
  const BucketRows bucket_rows = get_bucket_rows();
  WeightedRow* entries = buckets.data();
  const i64 end = len(buckets);
  for (i64 index = first; index < end; ++index) {
    bucket_rows.prefetch_bucket(entries[index].row);
  }

  // No processor could predict which entries stay. So a block's are first gathered as bits.
  i64 num_kept = first;
  auto boundary = boundaries.begin();
  for (i64 block = first; block < end; block += BLOCK_SIZE) {
    u64 kept = 0;
    for (i64 index = min(block + BLOCK_SIZE, end) - 1; index >= block; --index) {
      const auto [bucket, weight] = entries[index];
      kept = 2 * kept + (u64{bucket_rows.has_row(bucket)} & u64{std::bit_cast<u32>(weight) != 0});
    }
    for (; boundary != boundaries.end() && *boundary <= block + BLOCK_SIZE; ++boundary) {
      *boundary = num_kept + std::popcount(kept << (block + BLOCK_SIZE - *boundary));
    }
    for (; kept != 0; kept &= kept - 1) {
      const auto [bucket, weight] = entries[block + std::countr_zero(kept)];
      entries[num_kept++] = {bucket_rows.get_row(bucket), weight};
    }
  }
  buckets.resize(num_kept);
}

// It runs for every word, so it is flattened to inline `resize`.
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
void Dictionary::measure_known_part(u64 hash, i64 num_buckets, i64 num_found,
                                    WordFacts& facts) const {
  const float fraction = float(num_found) / float(num_buckets);
  const float known_part =
      max(float(get_bucket_rows().has_row(word_bucket(hash))), fraction * fraction);
  facts.known_characters = facts.num_characters * known_part;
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
  if (dictionary.alphabet == nullptr) {
    // In fastText the end of a text is the word </s>.
    padded_text.assign(new_text).append(1, ' ').append(FASTTEXT_END).append(2 * BLOCK_BYTES, ' ');
    text = padded_text;
  }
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
  const float fraction_of_text = terms.fraction_of_text;
  const bool takes_secrets = is_secret;
  float total_weight = 0;
  // Every term gets an entry in `rows`, but one with no weight is removed again.
  rows.resize(batch.size());
  std::array<float, BATCH_TERMS> weights;
  for (i64 index = 0; index < len(batch); ++index) {
    const Term& term = batch[index];
    weights[index] = fraction_of_text * min(float(term.count) * weight_of_one, 1.0F);
    if (!term.is_public && !takes_secrets) [[unlikely]] {
      secret_terms.push_back(term);
      weights[index] = 0;
    }
    total_weight += weights[index];
    const u32 weight_bits = std::bit_cast<u32>(weights[index]) & mask_if(term.kind != Term::WORD);
    rows[index] = {term.bucket(), std::bit_cast<float>(weight_bits)};
  }
  num_features += total_weight;

  const auto is_word = [&](i64 index) -> bool {
    return (batch[index].kind == Term::WORD) & (weights[index] > 0);
  };
  std::array<i32, BATCH_TERMS> word_indices;
  words.resize(select_indices(len(batch), is_word, word_indices.data()));
  for (i64 i = 0; i < len(words); ++i) {
    const Term& term = batch[word_indices[i]];
    words[i].hash = term.hash;
    words[i].spelling = term.spelling;
    words[i].weight = weights[word_indices[i]];
  }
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

// The first </s> ends the text. The offset is then moved to its very end.
[[gnu::flatten]] bool FeatureReader::next_as_fasttext() {
  const i64 stop = min(offset + BATCH_BYTES, len(text));
  if (offset >= stop) {
    return false;
  }
  while (offset < stop) {
    // The offset is at a blank or at the start of a word. Each end of a word is a bit of `ends`.
    const u64 blanks = find_blanks(&text[offset]);
    u64 starts = ~blanks & (blanks << 1 | 1);
    u64 ends = blanks & ~blanks << 1;
    const i64 block = offset;
    for (; ends != 0 && offset < len(text); starts &= starts - 1, ends &= ends - 1) {
      const i64 start = block + std::countr_zero(starts);
      add_fasttext_word({&text[start], size_t(block + std::countr_zero(ends) - start)});
    }
    if (offset == len(text)) {
      break;
    }
    offset = block + std::countr_zero(starts);  // That of an unfinished word, or of the next block.
    if (offset == block) {                      // One word fills the whole block.
      offset = std::find_if(&text[block], text.data() + len(text), is_blank) - text.data();
      add_fasttext_word({&text[block], size_t(offset - block)});
    }
  }
  dictionary.replace_by_rows(rows);
  num_features += float(len(rows));
  return true;
}

void FeatureReader::add_fasttext_word(Text word) {
  if (word == FASTTEXT_END) [[unlikely]] {
    offset = len(text);
  }
  if (dictionary.is_fasttext_label(word)) {
    return;
  }
  WeightedWord& added = words.emplace_back();
  added.hash = hash_padded_word(word);
  added.spelling = word;
  added.weight = 1;
  const Dictionary::Settings& settings = dictionary.settings;
  if (settings.word_ngrams < 2) {
    return;
  }

  u32 fnv_hash = FNV_BASIS;
  for (const char byte : word) {
    fnv_hash = extend_fnv(fnv_hash, byte);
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

vector<float> measure_coverage(const Dictionary& dictionary, const Texts& texts) {
  require(dictionary.alphabet != nullptr);
  FeatureReader reader(dictionary);
  vector<WeightedRow> rows;
  vector<float> result;
  for (i64 index = 0; index < texts.size(); ++index) {
    Coverage coverage;
    reader.begin(texts[index]);
    while (reader.next_batch()) {
      for (const auto& [hash, spelling, weight] : reader.words) {
        rows.clear();
        Dictionary::WordFacts facts = dictionary.append_buckets(hash, spelling, 1, rows);
        const i64 num_buckets = len(rows);
        dictionary.replace_by_rows(rows);
        dictionary.measure_known_part(hash, num_buckets, len(rows), facts);
        coverage.add(facts, weight);
      }
    }
    result.push_back(coverage.by_words_with_letters());
    result.push_back(coverage.by_all_words());
  }
  return result;
}

}  // namespace NCE_ISA
