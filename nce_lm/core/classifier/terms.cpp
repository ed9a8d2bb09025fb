#include "classifier/terms.h"

namespace NCE_ISA {
namespace {

constexpr i64 MIN_SLOTS = 1 << 8;
constexpr i64 MAX_SLOTS = 1 << 21;
constexpr i64 SPARE_TERMS = 8;    // for the last word's terms, and those that close a text
constexpr u64 START_OF_TEXT = 1;  // It stands for a word's hash, before the first word.

// Returns the offset of the first byte that is not ASCII, from `offset` on, or the text's length.
i64 skip_ascii(Text text, i64 offset) {
  constexpr u64 HIGH_BITS = 0x8080808080808080;
  while (offset + 8 <= len(text) && (load_u64(&text[offset]) & HIGH_BITS) == 0) {
    offset += 8;
  }
  while (offset < len(text) && u8(text[offset]) < 128) {
    ++offset;
  }
  return offset;
}

// An open-addressing hash table. A slot holds an index into `terms`, or 0 if it is empty.
struct TermTable {
  u32* slots;
  u64 slot_mask;
  Term* terms;
  i64 size = 0;

  // Counts the term once more. Nothing branches on whether it is new, since no processor could
  // predict that.
  [[gnu::always_inline]] Term& add(Term::Kind kind, u64 hash, Text spelling, bool is_public) {
    u64 slot = (hash >> 40) & slot_mask;
    terms[0].hash = hash;  // so that an empty slot ends the search too
    while (terms[slots[slot]].hash != hash) {
      slot = (slot + 1) & slot_mask;
    }

    // The entry after the last term is always filled in, and is kept only if the term is new.
    const auto spare = u32(size + 1);
    terms[spare] = {hash, spelling, 0, kind, false};
    const bool is_new = slots[slot] == 0;
    const u32 index = slots[slot] + spare * u32{is_new};
    slots[slot] = index;
    size += i64{is_new};

    Term& term = terms[index];
    term.count += 1;
    term.is_public |= is_public;
    return term;
  }
};

}  // namespace

Alphabet::Alphabet(In<i32> properties, In<i32> replaced, In<u8> replacements, In<i64> offsets)
    : properties(properties), replaced(replaced), replacements(replacements), offsets(offsets) {
  require(len(properties) >= 128 && len(offsets) == len(replaced) + 1);
  require_within(offsets, 0, len(replacements) + 1);
}

Text Alphabet::normalise(Text text, std::string& buffer) const {
  buffer.clear();
  i64 copied = 0;
  i64 offset = skip_ascii(text, 0);
  while (offset < len(text)) {
    const Character character = character_at(text, offset);
    if (character.has_replacement()) {
      const i64 index = std::ranges::lower_bound(replaced, character.code) - replaced.begin();
      require(index < len(replaced));
      buffer += text.substr(copied, offset - copied);
      buffer += as_text(replacements).substr(offsets[index], offsets[index + 1] - offsets[index]);
      copied = offset + character.size;
    }
    offset += character.size;
    if (character.size == 1) {
      offset = skip_ascii(text, offset);
    }
  }
  if (copied == 0) {
    return text;
  }
  buffer += text.substr(copied);
  return buffer;
}

void TermCounter::begin(Text new_text) {
  text = alphabet.normalise(new_text, buffer);
  offset = 0;
  is_in_secret = false;
  sequence_hash = 0;
}

bool TermCounter::count_part() {
  if (offset >= len(text)) {
    return false;
  }
  // The table is never over three quarters full. No text has more than one and a half distinct
  // terms for each byte, so only a text that needs over MAX_SLOTS can fill it.
  const i64 num_slots = std::clamp<i64>(2 * (len(text) - offset), MIN_SLOTS, MAX_SLOTS);
  slots.assign(std::bit_ceil(u64(num_slots)), 0);
  const i64 max_terms = len(slots) / 4 * 3;
  if (len(stored_terms) < max_terms + SPARE_TERMS) {
    stored_terms.resize(max_terms + SPARE_TERMS);
  }

  // The loop works on local copies, which the compiler can keep in registers.
  TermTable table{slots.data(), slots.size() - 1, stored_terms.data()};
  const Text whole = text;
  i64 next_offset = offset;
  i64 words_read = 0;
  u64 first_hash = 0;
  u64 previous_hash = 0;
  bool first_is_public = true;
  bool previous_is_public = true;
  while (next_offset < len(whole) && table.size < max_terms) {
    if (whole[next_offset] == SECRET_MARK) {
      is_in_secret = !is_in_secret;
    }
    const Word word = alphabet.read_word(whole, next_offset);
    if (word.hash == 0) {
      continue;
    }
    const bool is_public = !is_in_secret;
    table.add(Term::WORD, word.hash, word.spelling, is_public);
    if (word.cased_hash != word.hash) {
      table.add(Term::CASED_WORD, word.cased_hash, {}, is_public);
    }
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
    table.add(Term::PAIR, opening_pair, {}, first_is_public).count = u32(words_read);
  }
  num_terms = table.size;
  num_words = words_read;
  fraction_of_text = float(next_offset - offset) / float(len(whole));
  offset = next_offset;
  return true;
}

Lines::Lines(In<u8> text) : Texts{.bytes = text, .offsets = {}}, boundaries{0} {
  size_t line_feed = as_text(text).find('\n');
  while (line_feed != Text::npos) {
    boundaries.push_back(i64(line_feed + 1));
    line_feed = as_text(text).find('\n', line_feed + 1);
  }
  offsets = boundaries;
}

vector<i64> count_words(const Alphabet& alphabet, const Texts& texts, In<i64> chosen) {
  vector<i64> counts;
  for (const i64 index : chosen) {
    const Text text = texts[index];
    i64 count = 0;
    i64 offset = 0;
    while (offset < len(text)) {
      count += i64{alphabet.read_word(text, offset).hash != 0};
    }
    counts.push_back(count);
  }
  return counts;
}

}  // namespace NCE_ISA
