#include "classifier/fasttext_ngrams.h"

#include "text/fnv.h"

namespace NCE_ISA {
namespace {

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

// Writes an entry for each lane, `stride` entries apart.
inline void store_entries(WeightedRow* to, i64 stride, Uints buckets, Floats weights) {
  std::array<WeightedRow, LANES> entries;
  for (i64 lane = 0; lane < LANES; ++lane) {
    entries[lane] = {i32(buckets[lane]), weights[lane]};
  }
  for (i64 lane = 0; lane < LANES; ++lane) {
    to[lane * stride] = entries[lane];
  }
}

}  // namespace

FastTextNgrams::FastTextNgrams(i64 min_size, i64 max_size, i64 num_buckets)
    : min_size(max<i64>(min_size, 1)),
      max_size(max_size),
      num_buckets(u32(max<i64>(num_buckets, 1))) {}

void FastTextNgrams::clear() {
  word_starts.resize(1);
  are_ascii = true;
}

void FastTextNgrams::add_word(Text word) {
  i64 last = word_starts.back();
  // `list_buckets` reads some way beyond the last character.
  const i64 needed = last + len(word) + 3 + max_size + LANES;
  if (len(characters) < needed) {
    characters.resize(2 * needed);
  }
  u32* to = characters.data();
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

// Each character has an entry for each size of n-gram that may start there.
void FastTextNgrams::list_buckets(vector<WeightedRow>& buckets, Out<i64> ends) const {
  const i64 num_sizes = max_size - min_size + 1;
  const i64 num_characters = word_starts.back();
  buckets.resize(round_up(num_characters, LANES) * num_sizes);
  WeightedRow* entries = buckets.data();
  const u32 max_bytes = are_ascii ? 1 : 4;
  for (i64 first = 0; first < num_characters; first += LANES) {
    Uints hashes = FNV_BASIS - Uints{};
    Floats weights = broadcast(1);
    for (i64 size = 1; size <= max_size; ++size) {
      Uints last_characters;
      std::memcpy(&last_characters, &characters[first + size - 1], sizeof last_characters);
      for (u32 index = 0; index < max_bytes; ++index) {
        hashes = extend_by_byte(hashes, last_characters, index);
      }
      weights = last_characters == 0 ? Floats{} : weights;
      if (size >= min_size) {
        store_entries(entries + first * num_sizes + size - min_size, num_sizes,
                      find_remainders(hashes, num_buckets), weights);
      }
    }
  }
  buckets.resize(num_characters * num_sizes);

  for (i64 word = 0; word < len(ends); ++word) {
    ends[word] = word_starts[word + 1] * num_sizes;
    if (min_size == 1) {  // A bracket alone is no n-gram.
      entries[word_starts[word] * num_sizes].weight = 0;
      entries[ends[word] - 2 * num_sizes].weight = 0;
    }
  }
}

}  // namespace NCE_ISA
