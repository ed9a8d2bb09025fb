#include "text/word_table.h"

namespace NCE_ISA {
namespace {

// Takes eight bytes, and returns the highest bit of each that is a space or a line feed.
u64 flag_separators(u64 bytes) {
  constexpr u64 EVERY_BYTE = 0x0101010101010101;
  constexpr u64 LOW_BITS = 0x7F * EVERY_BYTE;
  constexpr u64 HIGH_BITS = 0x80 * EVERY_BYTE;
  // Adding 0x7F to a byte's low bits carries into its highest bit unless they are all zero.
  const auto flag_nonzero = [](u64 value) { return ((value & LOW_BITS) + LOW_BITS) | value; };
  const u64 not_spaces = flag_nonzero(bytes ^ (' ' * EVERY_BYTE));
  const u64 not_line_feeds = flag_nonzero(bytes ^ ('\n' * EVERY_BYTE));
  return ~(not_spaces & not_line_feeds) & HIGH_BITS;
}

}  // namespace

i64 WordTable::find(Text word) const {
  // A short word is copied to a buffer from which eight bytes can be read.
  std::array<u8, 8> buffer{};
  const u8* start = reinterpret_cast<const u8*>(word.data());
  if (word.size() < buffer.size()) {
    std::ranges::copy(word, buffer.begin());
    start = buffer.data();
  }
  return find(HashedWord{start, len(word), hash_word(start, len(word))});
}

inline void WordTable::assign_slot(i64 index) {
  u64 probe = hash_word(&spellings[offsets[index]], word_size(index));
  while (slots[probe & slot_mask()].index_plus_one != 0) {
    ++probe;
  }
  slots[probe & slot_mask()] = {u32(offsets[index]), u32(index + 1)};
}

i64 WordTable::add_new(Text word) {
  require(num_bytes() + len(word) < UINT32_MAX, "its words take over 4 GB");
  const u8* start = reinterpret_cast<const u8*>(word.data());
  spellings.insert(spellings.end() - SPARE_BYTES, start, start + word.size());
  spellings.insert(spellings.end() - SPARE_BYTES, ' ');
  offsets.push_back(len(spellings) - SPARE_BYTES);
  const i64 new_index = size() - 1;
  if (2 * size() > len(slots)) {
    slots.assign(2 * slots.size(), {});
    // The earliest words tend to be the commonest, so they get the slots that are tried first.
    for (i64 index = 0; index < new_index; ++index) {
      assign_slot(index);
    }
  }
  assign_slot(new_index);
  return new_index;
}

i64 WordTable::find_or_add(Text word) {
  const i64 index = find(word);
  return index == NONE ? add_new(word) : index;
}

void WordTable::for_each_batch(In<u8> text,
                               const std::function<void(In<HashedWord>)>& visit) const {
  constexpr i64 BATCH_SIZE = 256;
  constexpr i64 MAX_OVERSHOOT = 16;  // Each of the last eight bytes can write two entries.

  // The copy has a NUL before the text, and after it a space and enough NULs for every read.
  // The `max` only tells GCC that the size cannot wrap around, or it would warn.
  vector<u8> buffer(1 + max<i64>(len(text), 0) + 2 * SPARE_BYTES);
  u8* bytes = &buffer[1];
  std::ranges::copy(text, bytes);
  bytes[len(text)] = ' ';

  std::array<HashedWord, BATCH_SIZE + MAX_OVERSHOOT> words;
  i64 offset = 0;
  i64 word_start = 0;
  while (offset <= len(text)) {
    i64 num_words = 0;
    for (; offset <= len(text) && num_words < BATCH_SIZE; offset += 8) {
      // Each pass takes the lowest flag, and then clears it.
      for (u64 flags = flag_separators(load_u64(&bytes[offset])); flags != 0; flags &= flags - 1) {
        const i64 separator = offset + std::countr_zero(flags) / 8;
        // The word before the separator, and the separator itself, are always written. Each is kept
        // only if it is a word, which saves two branches.
        words[num_words] = {&bytes[word_start], separator - word_start, 0};
        num_words += i64{separator > word_start};
        words[num_words] = {&bytes[separator], 1, 0};
        num_words += i64{bytes[separator] == '\n'};
        word_start = separator + 1;
      }
    }

    const Out<HashedWord> batch(words.data(), num_words);
    for (HashedWord& word : batch) {
      word.hash = hash_word(word.start, word.size);
      prefetch(&slots[word.hash & slot_mask()]);
    }
    for (const HashedWord& word : batch) {
      prefetch(&spellings[slots[word.hash & slot_mask()].offset]);
    }
    visit(batch);
  }
}

vector<i32> WordTable::find_or_add_all(In<u8> text) {
  vector<i32> indices;
  for_each_batch(text, [&](In<HashedWord> words) {
    for (const HashedWord& word : words) {
      const i64 index = find(word);
      indices.push_back(i32(index == NONE ? add_new(word.text()) : index));
    }
  });
  return indices;
}

vector<u8> WordTable::spellings_from(i64 first_index) const {
  return {spellings.begin() + offsets.at(first_index), spellings.end() - SPARE_BYTES};
}

}  // namespace NCE_ISA
