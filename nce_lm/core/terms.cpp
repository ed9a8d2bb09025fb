#include "terms.h"

namespace NCE_ISA {
namespace {

constexpr i64 MIN_SLOTS = 1 << 8;
constexpr i64 MAX_SLOTS = 1 << 21;
constexpr i64 SPARE_TERMS = 8;    // for the last word's terms, and those that close a text
constexpr u64 START_OF_TEXT = 1;  // It stands for a word's hash, before the first word.

// Returns the place of the first byte that is not ASCII, from `place` on, or the text's length.
i64 skip_ascii(Text text, i64 place) {
  constexpr u64 HIGH_BITS = 0x8080808080808080;
  while (place + 8 <= len(text) && (eight_bytes(&text[place]) & HIGH_BITS) == 0) place += 8;
  while (place < len(text) && u8(text[place]) < 128) ++place;
  return place;
}

// An open-addressing hash table. A slot holds an index into `terms`, or 0 if it is empty.
struct TermTable {
  uint32_t* slots;
  u64 slot_mask;
  Term* terms;
  i64 size = 0;

  // Counts the term once more. Nothing branches on whether it is new, since no processor could
  // predict that.
  [[gnu::always_inline]] Term& add(Term::Kind kind, u64 hash, Text spelling, bool is_public) {
    u64 slot = hash >> 40 & slot_mask;
    terms[0].hash = hash;  // so that an empty slot ends the search too
    while (terms[slots[slot]].hash != hash) slot = (slot + 1) & slot_mask;

    // The place after the last term is always filled in, and is kept only if the term is new.
    const auto spare = uint32_t(size + 1);
    terms[spare] = {hash, spelling, 0, kind, false};
    const bool is_new = slots[slot] == 0;
    const uint32_t index = slots[slot] + spare * uint32_t{is_new};
    slots[slot] = index;
    size += i64{is_new};

    Term& term = terms[index];
    term.count += 1;
    term.is_public |= is_public;
    return term;
  }
};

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

bool TermCounter::count_part() {
  if (place >= len(text)) return false;
  // The table is never over three quarters full. No text has more than one and a half distinct
  // terms for each byte, so only a text that needs over MAX_SLOTS can fill it.
  const i64 num_slots = std::clamp<i64>(2 * (len(text) - place), MIN_SLOTS, MAX_SLOTS);
  slots.assign(std::bit_ceil(u64(num_slots)), 0);
  const i64 max_terms = len(slots) / 4 * 3;
  if (len(stored_terms) < max_terms + SPARE_TERMS) stored_terms.resize(max_terms + SPARE_TERMS);

  // The loop works on local copies, which the compiler can keep in registers.
  TermTable table{slots.data(), slots.size() - 1, stored_terms.data()};
  const Text whole = text;
  i64 next = place;
  i64 words_read = 0;
  u64 first_hash = 0;
  u64 previous_hash = 0;
  bool first_is_public = true;
  bool previous_is_public = true;
  while (next < len(whole) && table.size < max_terms) {
    if (whole[next] == SECRET_MARK) is_in_secret = !is_in_secret;
    const Word word = alphabet.read_word(whole, next);
    if (word.hash == 0) continue;
    const bool is_public = !is_in_secret;
    table.add(Term::WORD, word.hash, word.spelling, is_public);
    if (word.cased_hash != word.hash) table.add(Term::CASED_WORD, word.cased_hash, {}, is_public);
    if (words_read == 0) {
      first_hash = word.hash;
      first_is_public = is_public;
    } else if (counts_pairs) {
      const u64 pair = extend_hash(previous_hash, word.hash);
      table.add(Term::PAIR, pair, {}, is_public && previous_is_public);
    }
    previous_hash = word.hash;
    previous_is_public = is_public;
    sequence_hash = extend_hash(sequence_hash, word.hash);
    ++words_read;
  }
  if (counts_pairs && words_read > 0) {
    const u64 closing_pair = extend_hash(previous_hash, first_hash);
    table.add(Term::PAIR, closing_pair, {}, first_is_public && previous_is_public);
    // The first word is a term of its own. It counts in full, however long the text is.
    const u64 opening_pair = extend_hash(START_OF_TEXT, first_hash);
    table.add(Term::PAIR, opening_pair, {}, first_is_public).count = uint32_t(words_read);
  }
  num_terms = table.size;
  num_words = words_read;
  share_of_text = float(next - place) / float(len(whole));
  place = next;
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
