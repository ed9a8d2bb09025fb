// A quick first look at a large corpus, which picks the few words that could be secrets.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Picks out the words whose 4-grams of bytes are unfamiliar, in text that is mostly ASCII. Threads
// may share one, since it never changes.
class WordScreen {
 public:
  // A 4-gram is familiar if the sample has it at least twice. One with a digit never is, since any
  // long number may be a secret. The 4-grams are hashed, so a few others seem familiar too.
  explicit WordScreen(In<u8> sample);

  // Looks at the 4-gram at every second byte, and picks the words that two unfamiliar ones in a row
  // touch with more than their outermost bytes. Returns the start and the end of each run of such
  // words. The text must end with a line feed.
  vector<i64> find_odd_words(In<u8> text) const;

 private:
  bool is_familiar(const u8* gram) const;

  vector<u64> familiar_bits;  // one for each hash
};

}  // namespace NCE_ISA
