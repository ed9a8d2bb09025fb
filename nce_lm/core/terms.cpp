#include "terms.h"

namespace NCE_ISA {
namespace {

constexpr i64 MIN_SLOTS = 1 << 8;
constexpr i64 MAX_SLOTS = 1 << 21;
constexpr i64 MAX_TERMS_OF_A_WORD = 3;
constexpr u64 START_OF_TEXT = 1;  // It stands for a word's hash, before the first word.

// Returns the place of the first byte that is not ASCII, from `place` on, or the text's length.
i64 skip_ascii(Text text, i64 place) {
  constexpr u64 HIGH_BITS = 0x8080808080808080;
  while (place + 8 <= len(text) && (eight_bytes(&text[place]) & HIGH_BITS) == 0) place += 8;
  while (place < len(text) && u8(text[place]) < 128) ++place;
  return place;
}

}  // namespace

Alphabet::Alphabet(In<i32> properties, In<i32> replaced, In<u8> replacements, In<i64> edges)
    : properties(properties), replaced(replaced), replacements(replacements), edges(edges) {
  require(len(properties) >= 128 && len(edges) == len(replaced) + 1);
  require_within(edges, 0, len(replacements) + 1);
}

Text Alphabet::normalised(Text text, std::string& buffer) const {
  buffer.clear();
  i64 copied = 0;
  i64 place = skip_ascii(text, 0);
  while (place < len(text)) {
    const Character character = character_at(text, place);
    if (character.has_replacement()) {
      const i64 index = std::ranges::lower_bound(replaced, character.code) - replaced.begin();
      require(index < len(replaced));
      buffer += text.substr(copied, place - copied);
      buffer += text_of(replacements).substr(edges[index], edges[index + 1] - edges[index]);
      copied = place + character.size;
    }
    place += character.size;
    if (character.size == 1) place = skip_ascii(text, place);
  }
  if (copied == 0) return text;
  buffer += text.substr(copied);
  return buffer;
}

void TermCounter::begin(Text new_text) {
  text = alphabet.normalised(new_text, buffer);
  place = 0;
  is_in_secret = false;
  sequence_hash = 0;
}

// Nothing here branches on whether the term is new, since no processor could predict that.
inline void TermCounter::add(Term::Kind kind, u64 hash, Text spelling, bool is_public) {
  const u64 mask = slots.size() - 1;
  u64 slot = hash >> 40 & mask;
  while ((slots[slot] != 0) & (stored_terms[slots[slot]].hash != hash)) slot = (slot + 1) & mask;

  // The place after the last term is always filled in, and is kept only if the term is new.
  const auto spare = uint32_t(num_terms + 1);
  const auto size = uint16_t(min<i64>(len(spelling), MAX_WORD_BYTES + 3));
  stored_terms[spare] = {hash, spelling.data(), 0, size, kind, false};
  const bool is_new = slots[slot] == 0;
  slots[slot] += spare * uint32_t{is_new};
  num_terms += i64{is_new};

  Term& term = stored_terms[slots[slot]];
  term.count += 1;
  term.is_public |= is_public;
}

bool TermCounter::count_part() {
  if (place >= len(text)) return false;
  const i64 start = place;
  // No text has over one and a half distinct terms for each byte.
  const i64 num_slots = std::clamp<i64>(4 * (len(text) - start), MIN_SLOTS, MAX_SLOTS);
  slots.assign(std::bit_ceil(u64(num_slots)), 0);
  const i64 max_terms = len(slots) / 2;
  if (len(stored_terms) < max_terms + 2 * MAX_TERMS_OF_A_WORD)
    stored_terms.resize(max_terms + 2 * MAX_TERMS_OF_A_WORD);
  num_terms = 0;
  num_words = 0;

  u64 first_hash = 0;
  u64 previous_hash = 0;
  bool first_is_public = true;
  bool previous_is_public = true;
  while (place < len(text) && num_terms < max_terms) {
    if (text[place] == SECRET_MARK) is_in_secret = !is_in_secret;
    const Word word = alphabet.read_word(text, place);
    if (word.hash == 0) continue;
    const bool is_public = !is_in_secret;
    add(Term::WORD, word.hash, word.spelling, is_public);
    if (word.cased_hash != word.hash) add(Term::CASED_WORD, word.cased_hash, {}, is_public);
    if (num_words == 0) {
      first_hash = word.hash;
      first_is_public = is_public;
    } else if (counts_pairs) {
      add(Term::PAIR, extend_hash(previous_hash, word.hash), {}, is_public && previous_is_public);
    }
    previous_hash = word.hash;
    previous_is_public = is_public;
    sequence_hash = extend_hash(sequence_hash, word.hash);
    ++num_words;
  }
  if (counts_pairs && num_words > 0) {
    const u64 closing_pair = extend_hash(previous_hash, first_hash);
    add(Term::PAIR, closing_pair, {}, first_is_public && previous_is_public);
    // The first word is a term of its own. It counts in full, however long the text is.
    add(Term::PAIR, extend_hash(START_OF_TEXT, first_hash), {}, first_is_public);
    stored_terms[num_terms].count = uint32_t(num_words);
  }
  share_of_text = float(place - start) / float(len(text));
  return true;
}

vector<i64> count_words(const Alphabet& alphabet, const Texts& texts, In<i64> chosen) {
  vector<i64> counts;
  for (const i64 index : chosen) {
    const Text text = texts[index];
    i64 count = 0;
    for (i64 place = 0; place < len(text);) count += i64{alphabet.read_word(text, place).hash != 0};
    counts.push_back(count);
  }
  return counts;
}

}  // namespace NCE_ISA
