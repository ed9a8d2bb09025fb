// Finds the strings in a classifier's training texts that may be passwords, keys or numbers of
// accounts. `classifier/training/secrets.py` says why.
#pragma once

#include "classifier/terms.h"

namespace NCE_ISA {

// A *string* here is a run of characters from the alphabets that secrets are written in, with no
// punctuation at its ends, and no space but between digits, as in a card's number. It is a possible
// secret if only one group of texts has it, and it either holds a digit or is spelt at random: a
// model of the other strings' character trigrams predicts it little better than the frequencies of
// their characters do.
class SecretFinder {
 public:
  // The strings of some texts, in the order in which they first come, and without most repeats.
  struct StringList {
    struct Entry {
      u64 hash;
      i64 start;  // in `spellings`
      i32 size;
      u16 owner;  // as in a `Slot`
    };
    vector<Entry> entries;
    std::string spellings;
  };

  explicit SecretFinder(const Alphabet& alphabet) : alphabet(alphabet) {}

  // Lists the strings of the texts from `first` on. `groups` has a hash for each of those texts,
  // which is the same for copies. It reads no counts, so threads may call it during `count`.
  StringList list_strings(const Texts& texts, i64 first, In<u32> groups) const;

  // Notes the strings. Every text's must be counted, by one thread, before any text is marked.
  void count(const StringList& list);

  // Returns the texts from `first` to `end`, in normal form and with SECRET_MARK on both sides of
  // each possible secret; and where each text ends.
  std::tuple<vector<u8>, vector<i64>> mark(const Texts& texts, i64 first, i64 end) const;

 private:
  struct String {
    i64 start;  // in bytes
    i64 end;
    u64 hash;
    i64 num_characters;
    bool has_digit;
  };
  // Strings that fall into one slot are told apart by a part of their hashes. Only the first is
  // counted, and the others pass for unique, which is the safe mistake.
  struct Slot {
    u16 fingerprint = 0;  // or 0 if the slot is empty
    u16 owner = 0;        // part of the hash of the only group that has it, or SHARED
  };
  static constexpr u16 SHARED = 0;
  static constexpr i64 SLOT_BITS = 23;
  static constexpr i64 NGRAM_BITS = 22;

  void find_strings(Text text, vector<String>& strings) const;
  template <class Visit> void for_each_character(Text spelling, Visit visit) const;
  void count_ngrams(Text spelling);
  bool is_spelt_at_random(Text spelling) const;
  bool is_possible_secret(Text text, const String& string) const;

  const Alphabet& alphabet;
  vector<Slot> slots = vector<Slot>(1 << SLOT_BITS);
  // How often the distinct strings have each character n-gram, by its hash.
  vector<u32> ngram_counts = vector<u32>(1 << NGRAM_BITS);
};

}  // namespace NCE_ISA
