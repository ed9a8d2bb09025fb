#include "classifier/fasttext_speller.h"

#include "text/fnv.h"

namespace NCE_ISA {
namespace {

constexpr i64 BLOCK_CHARACTERS = 64;  // as many as a mask has bits

// Adds the characters' bytes of that index to their hashes, as `extend_fnv` does. A character with
// fewer bytes has a zero there, and leaves its hash as it is.
inline Uints extend_by_byte(Uints hashes, Uints characters, u32 index) {
  const Ints bytes = std::bit_cast<Ints>(characters << (24 - 8 * index)) >> 24;
  return bytes == 0 ? hashes : (hashes ^ std::bit_cast<Uints>(bytes)) * FNV_PRIME;
}

// Returns numbers % divisor, for a divisor under 2³¹. No processor divides vectors of integers.
inline Uints find_remainders(Uints numbers, u32 divisor) {
  using Doubles = double __attribute__((vector_size(8 * LANES)));
  const Doubles halves = __builtin_convertvector(std::bit_cast<Ints>(numbers >> 1), Doubles);
  // Twice this is the quotient, or is a little too low.
  const Ints half_quotients = __builtin_convertvector(halves * ((1 - 0x1p-40) / divisor), Ints);
  Uints remainders = numbers - 2 * divisor * std::bit_cast<Uints>(half_quotients);
  remainders = remainders >= divisor ? remainders - divisor : remainders;
  remainders = remainders >= divisor ? remainders - divisor : remainders;
  return remainders >= divisor ? Uints{} : remainders;  // That is only for a divisor of 1.
}

}  // namespace

void FastTextSpeller::clear() {
  words.clear();
  word_starts.resize(1);
  are_ascii = true;
}

[[gnu::flatten]] void FastTextSpeller::add_word(Text word) {
  const auto owner = i32(words.size());
  words.emplace_back(In<u8>(reinterpret_cast<const u8*>(word.data()), word.size()));
  dictionary.fasttext_words.prefetch_slot(words.back());
  i64 last = word_starts.back();
  if (num_sizes == 0) {
    word_starts.push_back(last + 1);
    return;
  }
  // `hash_ngrams` reads some way beyond the last character.
  const i64 needed = last + len(word) + 3 + max_size + BLOCK_CHARACTERS;
  if (len(characters) < needed) {
    characters.resize(2 * needed);
    owners.resize(2 * needed);
  }
  u32* to = characters.data();
  if (word == FASTTEXT_END) {  // It has no n-grams.
    to[last] = 0;
    word_starts.push_back(last + 1);
    return;
  }
  const Ints same_owners = owner - Ints{};
  for (i64 offset = 0; offset < len(word) + 2; offset += LANES) {
    std::memcpy(&owners[last + offset], &same_owners, sizeof same_owners);
  }

  u32 character = '<';
  u32 shift = 0;
  u32 all_bits = 0;
  to[last] = character;
  // Nothing branches on where a character starts, since no processor could predict that.
  for (const u8 byte : word) {
    const u32 continues = u32(mask_if((byte & 0xC0) == 0x80));
    shift = (shift + 8) & continues & 31;
    character = (character & continues) | u32{byte} << shift;
    last += 1 + i32(continues);
    to[last] = character;
    all_bits |= byte;
  }
  to[last + 1] = '>';
  to[last + 2] = 0;
  are_ascii &= all_bits < 128;
  word_starts.push_back(last + 3);
}

void FastTextSpeller::find_rows() {
  const i64 num_words = len(words);
  if (len(rows) < first_row(num_words)) {
    rows.resize(2 * first_row(num_words));
  }
  num_rows.resize(num_words);
  if (num_sizes > 0) {
    hash_ngrams();
  }
  for (i64 word = 0; word < num_words; ++word) {
    const i64 row = dictionary.fasttext_words.find(words[word]);
    rows[first_row(word)] = {i32(row), 1};
    num_rows[word] = i64{row != NONE};
  }
  for (i64 size = min_size; size <= max_size; ++size) {
    append_ngram_rows(size);
  }
}

// Fills `buckets`.
void FastTextSpeller::hash_ngrams() {
  stride = round_up(word_starts.back(), LANES);
  if (len(buckets) < num_sizes * stride) {
    buckets.resize(2 * num_sizes * stride);
  }
  std::fill_n(characters.begin() + word_starts.back(), LANES, 0);
  const auto num_buckets = u32(dictionary.settings.num_buckets);
  const u32 max_bytes = are_ascii ? 1 : 4;
  for (i64 first = 0; first < stride; first += LANES) {
    Uints hashes = FNV_BASIS - Uints{};
    Ints has_left_word{};
    for (i64 size = 1; size <= max_size; ++size) {
      Uints last_characters;
      std::memcpy(&last_characters, &characters[first + size - 1], sizeof last_characters);
      for (u32 index = 0; index < max_bytes; ++index) {
        hashes = extend_by_byte(hashes, last_characters, index);
      }
      has_left_word |= last_characters == 0;
      if (size >= min_size) {
        const Uints found =
            has_left_word != 0 ? num_buckets - Uints{} : find_remainders(hashes, num_buckets);
        std::memcpy(&buckets[(size - min_size) * stride + first], &found, sizeof found);
      }
    }
  }
  for (i64 word = 0; word < len(words) && min_size == 1; ++word) {  // A bracket is no n-gram.
    buckets[word_starts[word]] = num_buckets;
    buckets[max(word_starts[word + 1] - 2, word_starts[word])] = num_buckets;
  }
}

void FastTextSpeller::append_ngram_rows(i64 size) {
  const u32* size_buckets = buckets.data() + (size - min_size) * stride;
  const BucketRows bucket_rows = dictionary.get_bucket_rows();
  const i64 num_characters = word_starts.back();
  for (i64 block = 0; block < num_characters; block += BLOCK_CHARACTERS) {
    u64 found = 0;
    for (i64 index = min(block + BLOCK_CHARACTERS, num_characters) - 1; index >= block; --index) {
      found = 2 * found + u64{bucket_rows.has_row(size_buckets[index])};
    }
    for (; found != 0; found &= found - 1) {
      const i64 index = block + std::countr_zero(found);
      const i64 word = owners[index];
      rows[first_row(word) + num_rows[word]++] = {bucket_rows.get_row(size_buckets[index]), 1};
    }
  }
}

}  // namespace NCE_ISA
