// Finds copies and near copies among texts, by MinHash. `classifier/copies.py` uses it.
#pragma once

#include "classifier/terms.h"

namespace NCE_ISA {

constexpr i64 SIGNATURE_SIZE = 16;

// Returns [chosen texts, SIGNATURE_SIZE]: the MinHash signatures of their words and word pairs.
//
// Two texts agree at each position with a probability equal to the Jaccard similarity of their
// terms. Identifiers are ignored, and so are terms if their bucket has its bit set in
// `boilerplate`. A text with fewer than `min_terms` other terms could resemble another by chance,
// so its signature is made from its whole sequence of words, and matches only the same sequence.
vector<u16> compute_signatures(const Alphabet& alphabet, const Texts& texts, In<i64> chosen,
                               In<u8> boilerplate, i64 min_terms);

// An index of the rows of `signatures`, by locality-sensitive hashing. Its hash table is `slots`,
// which starts as zeros and has at least SLOTS_PER_SIGNATURE entries for each row.
class SignatureIndex {
 public:
  static constexpr i64 SLOTS_PER_SIGNATURE = 12;

  SignatureIndex(In<u16> signatures, Out<u32> slots);

  // Returns, for each query, in how many positions it agrees with the closest indexed row.
  vector<i32> best_agreements(In<u16> queries) const;

  // Goes through the rows from `first` to `end`, and indexes each unless it agrees with an indexed
  // row in `min_agreement` positions. Returns, for each, the row that stands for it: that one, or
  // itself.
  vector<i64> add(i64 first, i64 end, i64 min_agreement);

 private:
  struct Match {
    i64 row = NONE;
    i32 agreement = 0;
  };
  Match find_closest(const u16* query) const;
  i64 first_slot(const u16* signature, i64 band) const;
  i64 find_slot(const u16* signature, i64 band) const;
  const u16* signature_at(i64 row) const { return &signatures[row * SIGNATURE_SIZE]; }

  In<u16> signatures;
  Out<u32> slots;  // Each holds a row plus one, or 0 if it is empty.
};

}  // namespace NCE_ISA
