#include "classifier/secret_finder.h"

#include <cmath>

namespace NCE_ISA {
namespace {

// The shortest possible secrets: with a digit, such as a PIN, and without one.
constexpr i64 MIN_CHARACTERS_WITH_DIGIT = 3;
constexpr i64 MIN_CHARACTERS = 6;
// Each order of the trigram model is smoothed with this many counts from the order below.
constexpr double SMOOTHING = 10;
constexpr double USUAL_ALPHABET = 30;  // characters
// The model must gain this many nats on each character of a string beyond MIN_CHARACTERS, or the
// string is taken for random. It was chosen to catch passwords of alternating consonants and vowels
// in `banking77`, and to leave the words of SIB-200's sentences in twelve languages alone.
constexpr double MIN_GAIN = 0.3;

// The indices in `ngram_counts` of the n-grams that end with a character, and of their contexts.
struct Ngrams {
  u64 unigram;  // the character after any other of the last one's script
  u64 bigram;
  u64 trigram;
  u64 unigram_context;
  u64 bigram_context;
  u64 trigram_context;
};

// Latin, Greek, Cyrillic, Armenian, Hebrew and Arabic letters, and katakana. In scripts without
// spaces, a run that only one text has is an ordinary phrase.
bool may_be_in_secret(i64 code) {
  const bool is_katakana = (0x30A1 <= code && code <= 0x30FC) || code == 0x3099 || code == 0x309A;
  return (' ' < code && code < 0x800) || is_katakana;
}

u16 make_fingerprint(u64 hash) { return u16(hash >> 24) | 1; }

}  // namespace

// Fills `strings` with those of the text that are long enough to be secrets.
void SecretFinder::find_strings(Text text, vector<String>& strings) const {
  strings.clear();
  i64 offset = 0;
  while (offset < len(text)) {
    // `string` ends at the last letter or digit so far, and `run` goes on through punctuation.
    String string{};
    String run{};
    while (offset < len(text)) {
      const Alphabet::Character character = alphabet.character_at(text, offset);
      const i64 start = offset;
      offset += character.size;
      const bool joins_digits = character.code == ' ' && run.has_digit && offset < len(text) &&
                                is_digit(text[start - 1]) && is_digit(text[offset]);
      if (!may_be_in_secret(character.code) && !joins_digits) {
        break;
      }
      const bool is_in_word = character.kind() == Alphabet::IN_WORD;
      if (run.num_characters == 0 && !is_in_word) {
        continue;
      }
      if (run.num_characters == 0) {
        run.start = start;
      }
      run.end = offset;
      run.hash = extend_hash(run.hash, character.lower_case());
      run.num_characters += 1;
      run.has_digit |= is_digit(character.code);
      if (is_in_word) {
        string = run;
      }
    }
    const i64 min_characters = string.has_digit ? MIN_CHARACTERS_WITH_DIGIT : MIN_CHARACTERS;
    if (string.num_characters < min_characters) {
      continue;
    }
    strings.push_back(string);
  }
}

// Calls `visit` with the `Ngrams` of each character, in lower case.
template <class Visit> void SecretFinder::for_each_character(Text spelling, Visit visit) const {
  constexpr u64 START = ' ';
  constexpr u64 ANY = 1;  // It follows a context, to tell that from the n-gram of the same letters.
  const auto index_for = [](u64 first, u64 second, u64 third) {
    return (first << 32 | second << 16 | third) * HASH_MULTIPLIER >> (64 - NGRAM_BITS);
  };
  u64 before_last = START;
  u64 last = START;
  for (i64 offset = 0; offset < len(spelling);) {
    const Alphabet::Character character = alphabet.character_at(spelling, offset);
    const u64 code = character.lower_case();
    // A script is roughly a block of 256 code points. Staying within one is no sign of a word.
    const u64 script = last == START ? 1 : 2 + last / 256;
    visit(Ngrams{.unigram = index_for(script, 0, code),
                 .bigram = index_for(0, last, code),
                 .trigram = index_for(before_last, last, code),
                 .unigram_context = index_for(script, 0, ANY),
                 .bigram_context = index_for(0, last, ANY),
                 .trigram_context = index_for(before_last, last, ANY)});
    before_last = last;
    last = code;
    offset += character.size;
  }
}

// Whether the trigram model predicts the characters too little better than the unigram model does.
bool SecretFinder::is_spelt_at_random(Text spelling) const {
  // The string has been counted itself, which must not make it look usual.
  const auto others = [&](u64 index) { return max(double(ngram_counts[index]) - 1, 0.0); };
  double log_ratio = 0;
  i64 num_characters = 0;
  for_each_character(spelling, [&](const Ngrams& ngrams) {
    const double by_unigram =
        (others(ngrams.unigram) + 1) / (others(ngrams.unigram_context) + USUAL_ALPHABET);
    const double by_bigram = (others(ngrams.bigram) + SMOOTHING * by_unigram) /
                             (others(ngrams.bigram_context) + SMOOTHING);
    const double by_trigram = (others(ngrams.trigram) + SMOOTHING * by_bigram) /
                              (others(ngrams.trigram_context) + SMOOTHING);
    log_ratio += std::log(by_trigram / by_unigram);
    ++num_characters;
  });
  return log_ratio <= MIN_GAIN * double(num_characters - MIN_CHARACTERS);
}

SecretFinder::StringList SecretFinder::list_strings(const Texts& texts, i64 first,
                                                    In<u32> groups) const {
  // The last entry for each value of a hash's highest bits. A string that has been displaced from
  // here is listed again, which takes `count` a little time but does not change its result.
  constexpr i64 RECENT_BITS = 16;
  vector<i64> recent_entries(1 << RECENT_BITS, NONE);
  StringList list;
  std::string buffer;
  vector<String> strings;
  for (i64 index = 0; index < len(groups); ++index) {
    const Text text = alphabet.normalise(texts[first + index], buffer);
    const auto owner = u16(1 + groups[index] % UINT16_MAX);
    find_strings(text, strings);
    for (const String& string : strings) {
      i64& recent = recent_entries[string.hash >> (64 - RECENT_BITS)];
      if (recent == NONE || list.entries[recent].hash != string.hash) {
        recent = len(list.entries);
        const Text spelling = text.substr(string.start, string.end - string.start);
        list.entries.push_back({string.hash, len(list.spellings), i32(len(spelling)), owner});
        list.spellings += spelling;
      } else if (list.entries[recent].owner != owner) {
        list.entries[recent].owner = SHARED;
      }
    }
  }
  return list;
}

void SecretFinder::count(const StringList& list) {
  constexpr i64 PREFETCH_DISTANCE = 16;
  const i64 num_entries = len(list.entries);
  for (i64 index = 0; index < num_entries; ++index) {
    const u64 upcoming_hash = list.entries[min(index + PREFETCH_DISTANCE, num_entries - 1)].hash;
    prefetch(&slots[upcoming_hash >> (64 - SLOT_BITS)]);

    const StringList::Entry& entry = list.entries[index];
    Slot& slot = slots[entry.hash >> (64 - SLOT_BITS)];
    if (slot.fingerprint == 0) {
      slot = {make_fingerprint(entry.hash), entry.owner};
      count_ngrams(Text(list.spellings).substr(entry.start, entry.size));
    } else if (slot.fingerprint == make_fingerprint(entry.hash) && slot.owner != entry.owner) {
      slot.owner = SHARED;
    }
  }
}

void SecretFinder::count_ngrams(Text spelling) {
  for_each_character(spelling, [&](const Ngrams& ngrams) {
    ++ngram_counts[ngrams.unigram];
    ++ngram_counts[ngrams.bigram];
    ++ngram_counts[ngrams.trigram];
    ++ngram_counts[ngrams.unigram_context];
    ++ngram_counts[ngrams.bigram_context];
    ++ngram_counts[ngrams.trigram_context];
  });
}

bool SecretFinder::is_possible_secret(Text text, const String& string) const {
  const Slot slot = slots[string.hash >> (64 - SLOT_BITS)];
  if (slot.fingerprint == make_fingerprint(string.hash) && slot.owner == SHARED) {
    return false;
  }
  if (string.has_digit) {
    return true;
  }
  return is_spelt_at_random(text.substr(string.start, string.end - string.start));
}

std::tuple<vector<u8>, vector<i64>> SecretFinder::mark(const Texts& texts, i64 first,
                                                       i64 end) const {
  constexpr std::array<char, 3> MARK{' ', SECRET_MARK, ' '};
  std::string buffer;
  vector<String> strings;
  vector<u8> marked;
  vector<i64> ends;
  const auto append = [&](const auto& bytes) {
    marked.insert(marked.end(), bytes.begin(), bytes.end());
  };
  for (i64 index = first; index < end; ++index) {
    const Text text = alphabet.normalise(texts[index], buffer);
    find_strings(text, strings);
    for (const String& string : strings) {
      prefetch(&slots[string.hash >> (64 - SLOT_BITS)]);
    }
    i64 copied = 0;
    for (const String& string : strings) {
      if (!is_possible_secret(text, string)) {
        continue;
      }
      append(text.substr(copied, string.start - copied));
      append(MARK);
      append(text.substr(string.start, string.end - string.start));
      append(MARK);
      copied = string.end;
    }
    append(text.substr(copied));
    ends.push_back(len(marked));
  }
  return {std::move(marked), std::move(ends)};
}

}  // namespace NCE_ISA
