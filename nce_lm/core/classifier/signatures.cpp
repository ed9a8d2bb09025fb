#include "classifier/signatures.h"

namespace NCE_ISA {
namespace {

// A band is two neighbouring positions of a signature. Texts that share a band are compared in
// full.
constexpr i64 NUM_BANDS = SIGNATURE_SIZE / 2;
constexpr i64 SIGNATURE_PREFETCH_DISTANCE = 4;

using Minima = std::array<u32, SIGNATURE_SIZE>;

// Lowers each minimum by the value that its own hash function gives to the term.
void include_term(u64 hash, Minima& minima) {
  const auto high = u32(hash >> 32);
  const auto low = u32(hash * HASH_MULTIPLIER >> 32) | 1;
  for (u32 position = 0; position < SIGNATURE_SIZE; ++position) {
    u32 value = high + position * low;
    value = (value ^ (value >> 16)) * u32(HASH_MULTIPLIER >> 32);
    minima[position] = min(minima[position], value);
  }
}

// Returns the text without its identifiers, such as ticket numbers, dates and UUIDs. Those are the
// runs of visible ASCII characters that have several digits. A text that has little else stays as
// it is, since they are all that it says.
Text without_identifiers(Text text, std::string& buffer) {
  constexpr i64 MIN_DIGITS = 5;
  constexpr i64 MIN_OTHER_BYTES = 10;
  const auto is_visible_ascii = [](char byte) { return '!' <= byte && byte <= '~'; };
  if (std::ranges::count_if(text, is_digit) < MIN_DIGITS) {
    return text;
  }
  buffer.clear();
  i64 copied = 0;
  i64 start = 0;
  while (start < len(text)) {
    const i64 end =
        std::find_if_not(text.begin() + start, text.end(), is_visible_ascii) - text.begin();
    if (std::ranges::count_if(text.substr(start, end - start), is_digit) >= MIN_DIGITS) {
      buffer += text.substr(copied, start - copied);
      copied = end;
    }
    start = end + 1;
  }
  buffer += text.substr(copied);
  return len(buffer) < MIN_OTHER_BYTES ? text : Text(buffer);
}

u32 read_band(const u16* signature, i64 band) {
  return u32{signature[2 * band]} << 16 | signature[2 * band + 1];
}

}  // namespace

vector<u16> compute_signatures(const Alphabet& alphabet, const Texts& texts, In<i64> chosen,
                               In<u8> boilerplate, i64 min_terms) {
  require(len(boilerplate) == NUM_BUCKETS / 8);
  TermCounter counter(alphabet, true);
  std::string buffer;
  vector<u16> signatures;
  for (const i64 index : chosen) {
    Minima minima;
    minima.fill(UINT32_MAX);
    i64 num_terms = 0;
    counter.begin(without_identifiers(texts[index], buffer));
    while (counter.count_part()) {
      for (const Term& term : counter.terms()) {
        prefetch(&boilerplate[term.bucket() / 8]);
      }
      for (const Term& term : counter.terms()) {
        const bool is_boilerplate =
            ((boilerplate[term.bucket() / 8] >> (term.bucket() % 8)) & 1) != 0;
        if (is_boilerplate || term.kind == Term::CASED_WORD) {
          continue;
        }
        include_term(term.hash, minima);
        ++num_terms;
      }
    }
    if (num_terms < min_terms) {
      minima.fill(UINT32_MAX);
      include_term(counter.sequence_hash, minima);
    }
    // The high bits of a minimum are mostly zeros, so it is hashed again before it is cut down.
    for (const u32 minimum : minima) {
      signatures.push_back(u16(minimum * HASH_MULTIPLIER >> 48));
    }
  }
  return signatures;
}

SignatureIndex::SignatureIndex(In<u16> signatures, Out<u32> slots)
    : signatures(signatures), slots(slots) {
  require(len(signatures) % SIGNATURE_SIZE == 0 && !slots.empty() && len(slots) <= UINT32_MAX);
  require(len(slots) >= len(signatures) / SIGNATURE_SIZE * SLOTS_PER_SIGNATURE);
}

// Returns the slot at which the search for this band starts.
i64 SignatureIndex::first_slot(const u16* signature, i64 band) const {
  const u64 hash = extend_hash(band + 1, read_band(signature, band));
  return i64((hash >> 32) * slots.size() >> 32);
}

// Returns the slot of the row that shares this band, or else the empty slot where it would go.
i64 SignatureIndex::find_slot(const u16* signature, i64 band) const {
  i64 slot = first_slot(signature, band);
  while (slots[slot] != 0) {
    if (read_band(signature_at(slots[slot] - 1), band) == read_band(signature, band)) {
      break;
    }
    slot = slot + 1 < len(slots) ? slot + 1 : 0;
  }
  return slot;
}

// Returns the indexed row that agrees best with the query, of those that share a band with it.
SignatureIndex::Match SignatureIndex::find_closest(const u16* query) const {
  Match closest;
  for (i64 band = 0; band < NUM_BANDS; ++band) {
    const i64 row = i64{slots[find_slot(query, band)]} - 1;
    if (row == NONE) {
      continue;
    }
    i32 agreement = 0;
    for (i64 position = 0; position < SIGNATURE_SIZE; ++position) {
      agreement += i32{signature_at(row)[position] == query[position]};
    }
    if (agreement > closest.agreement) {
      closest = {row, agreement};
    }
  }
  return closest;
}

vector<i32> SignatureIndex::best_agreements(In<u16> queries) const {
  require(len(queries) % SIGNATURE_SIZE == 0);
  vector<i32> agreements;
  for (i64 start = 0; start < len(queries); start += SIGNATURE_SIZE) {
    agreements.push_back(find_closest(&queries[start]).agreement);
  }
  return agreements;
}

vector<i64> SignatureIndex::add(i64 first, i64 end, i64 min_agreement) {
  require(0 <= first && first <= end && end * SIGNATURE_SIZE <= len(signatures));
  vector<i64> representatives;
  for (i64 row = first; row < end; ++row) {
    const u16* upcoming = signature_at(min(row + SIGNATURE_PREFETCH_DISTANCE, end - 1));
    for (i64 band = 0; band < NUM_BANDS; ++band) {
      prefetch(&slots[first_slot(upcoming, band)]);
    }

    const Match closest = find_closest(signature_at(row));
    if (closest.agreement >= min_agreement) {
      representatives.push_back(closest.row);
      continue;
    }
    representatives.push_back(row);
    for (i64 band = 0; band < NUM_BANDS; ++band) {
      u32& slot = slots[find_slot(signature_at(row), band)];
      if (slot == 0) {
        slot = u32(row + 1);
      }
    }
  }
  return representatives;
}

}  // namespace NCE_ISA
