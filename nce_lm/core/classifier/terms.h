// Cuts a text into words and counts its *terms*, which are its words and its pairs of neighbouring
// words. `classifier/features.py` describes the features that are made from them.
#pragma once

#include <string>

#include "text/characters.h"

namespace NCE_ISA {

// Features are hashed into this many buckets. The first quarter is for words, the second for pairs
// of words, and the rest for character n-grams.
constexpr i64 NUM_BUCKETS = 1 << 24;
constexpr i64 MAX_WORD_BYTES = 1024;  // A longer run of letters is cut into several words.

// In training text, a possible secret stands between two of these bytes, each with a space on both
// sides. UTF-8 never uses the byte, so users' text cannot hold it.
constexpr char SECRET_MARK = '\xFF';

inline u64 extend_hash(u64 hash, u64 value) {
  return (std::rotl(hash, 29) ^ value) * HASH_MULTIPLIER;
}
// A bucket is the highest 22 bits of a hash, or the highest 23 for an n-gram.
inline i32 word_bucket(u64 hash) { return i32(hash >> 42); }
inline i32 pair_bucket(u64 hash) { return i32(NUM_BUCKETS / 4 + (hash >> 42)); }
inline i32 ngram_bucket(u64 hash) { return i32(NUM_BUCKETS / 2 + (hash >> 41)); }

inline bool is_digit(i64 code) { return '0' <= code && code <= '9'; }
// Whether fastText splits words at the byte: ASCII white space, and NUL.
inline bool is_blank(char byte) {
  return byte == ' ' || ('\t' <= byte && byte <= '\r') || byte == 0;
}
constexpr Text LABEL_PREFIX = "__label__";

struct Word {
  u64 hash;        // of its lower case, or 0 if there was no word
  u64 cased_hash;  // of the word as it was written
  Text spelling;
};

// What the classifier knows about characters. Python works it out, since Python knows Unicode.
class Alphabet {
 public:
  enum Kind : u8 {
    SPACE,
    IN_WORD,      // such as a letter or a digit
    SINGLE_WORD,  // a word by itself, such as an ideograph or a comma
    IGNORED
  };

  struct Character {
    i64 code;
    i64 size;  // in bytes
    i32 properties;

    i32 lower_case() const { return properties & LOWER_CASE; }
    bool is_letter() const { return (properties & IS_LETTER) != 0; }
    bool has_replacement() const { return (properties & HAS_REPLACEMENT) != 0; }
    Kind kind() const { return Kind(properties >> KIND_SHIFT); }
  };

  // `properties` has an entry for each code point of the first planes, laid out as the constants
  // below say. `replaced` lists the code points that have a replacement, in rising order. That of
  // the nth is `replacements[offsets[n]:offsets[n + 1]]`.
  Alphabet(In<i32> properties, In<i32> replaced, In<u8> replacements, In<i64> offsets);

  [[gnu::always_inline]] Character character_at(Text text, i64 offset) const {
    if (u8(text[offset]) < 128) {
      return {text[offset], 1, properties[text[offset]]};
    }
    const auto [code, size] = decode_first(text.substr(offset));
    if (code < len(properties)) {
      return {code, size, properties[code]};
    }
    // Nearly all the characters of the later planes are ideographs.
    return {code, size, i32(code) | IS_LETTER | SINGLE_WORD << KIND_SHIFT};
  }

  // Returns the text with compatibility characters, such as full-width letters, replaced by the
  // usual ones. The result lies in `buffer` if anything had to be replaced.
  Text normalise(Text text, std::string& buffer) const;

  // Reads the word at `offset`, and moves `offset` past it. A space or a label gives no word.
  Word read_word(Text text, i64& offset) const;

 private:
  static constexpr i32 LOWER_CASE = (1 << 21) - 1;
  static constexpr i32 IS_LETTER = 1 << 21;
  static constexpr i32 HAS_REPLACEMENT = 1 << 22;
  static constexpr i32 KIND_SHIFT = 24;

  In<i32> properties;
  In<i32> replaced;
  In<u8> replacements;
  In<i64> offsets;
};

[[gnu::always_inline]] inline Word Alphabet::read_word(Text text, i64& offset) const {
  const i64 start = offset;
  const bool may_be_label = text[start] == '_' && (start == 0 || is_blank(text[start - 1]));
  if (may_be_label && text.substr(start).starts_with(LABEL_PREFIX)) {
    while (offset < len(text) && !is_blank(text[offset])) {
      ++offset;
    }
    return {};
  }
  u64 hash = 0;
  u64 cased_hash = 0;
  // Most words start with ASCII letters, which need fewer tests.
  const i64 ascii_end = min(len(text), start + MAX_WORD_BYTES);
  for (; offset < ascii_end && u8((text[offset] | 0x20) - 'a') < 26; ++offset) {
    hash = extend_hash(hash, text[offset] | 0x20);
    cased_hash = extend_hash(cased_hash, text[offset]);
  }
  while (offset < len(text)) {
    const Character character = character_at(text, offset);
    const Kind kind = character.kind();
    if (kind == IN_WORD && offset - start < MAX_WORD_BYTES) {
      hash = extend_hash(hash, character.lower_case());
      cased_hash = extend_hash(cased_hash, character.code);
      offset += character.size;
      continue;
    }
    if (kind == SINGLE_WORD && hash == 0) {
      hash = extend_hash(0, character.lower_case());
      cased_hash = hash;
      offset += character.size;
      break;
    }
    if (kind == SPACE || kind == IGNORED) {
      offset += character.size;
    }
    if (kind != IGNORED) {
      break;
    }
  }
  return {hash, cased_hash, {&text[start], size_t(offset - start)}};
}

// A word in lower case, a word as it was written if that differs, or a pair of words.
struct Term {
  enum Kind : u8 { WORD, CASED_WORD, PAIR };

  u64 hash;
  Text spelling;  // of a word, as it first came
  u32 count;
  Kind kind;
  bool is_public;  // whether it came anywhere outside a possible secret

  i32 bucket() const { return word_bucket(hash) + (pair_bucket(0) & i32(mask_if(kind == PAIR))); }
};

// Counts the distinct terms of one text at a time. It belongs to one thread.
//
// The last word makes a pair with the first, as if the text were a ring. So a text that is repeated
// has the same terms as the original, in the same proportions.
class TermCounter {
 public:
  TermCounter(const Alphabet& alphabet, bool counts_pairs)
      : alphabet(alphabet), counts_pairs(counts_pairs) {}

  void begin(Text new_text);

  // Counts the next part of the text, or returns false if none is left. To bound the memory, a text
  // with about a million distinct terms has several parts. Any other text is a single part.
  bool count_part();

  In<Term> terms() const { return In<Term>(stored_terms).subspan(1, num_terms); }
  i64 num_words = 0;           // in this part, with repeats
  float fraction_of_text = 0;  // that this part makes up, in bytes
  u64 sequence_hash = 0;       // of all the words so far, in lower case and in order

 private:
  const Alphabet& alphabet;
  bool counts_pairs;
  std::string buffer;
  Text text;
  i64 offset = 0;
  bool is_in_secret = false;

  // The memory of a hash table of terms, which are stored from index 1 on.
  vector<u32> slots;
  vector<Term> stored_terms;
  i64 num_terms = 0;
};

// Many texts that lie end to end.
struct Texts {
  In<u8> bytes;
  In<i64> offsets;  // the size() + 1 boundaries of the texts in `bytes`

  i64 size() const { return len(offsets) - 1; }
  Text operator[](i64 index) const {
    require(index >= 0 && index < size());
    const i64 start = offsets[index];
    const i64 end = offsets[index + 1];
    require(0 <= start && start <= end && end <= len(bytes));
    return as_text(bytes).substr(start, end - start);
  }
};

// The lines of a text, each with its line feed. Whatever follows the last line feed is left out.
class Lines : public Texts {
 public:
  explicit Lines(In<u8> text);
  Lines(const Lines&) = delete;
  Lines& operator=(const Lines&) = delete;

 private:
  vector<i64> boundaries;  // which `offsets` refers to
};

// Returns the number of words in each of the chosen texts.
vector<i64> count_words(const Alphabet& alphabet, const Texts& texts, In<i64> chosen);

}  // namespace NCE_ISA
