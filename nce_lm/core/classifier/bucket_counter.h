// Counts the texts that have each feature. `classifier/counting.py` uses it.
#pragma once

#include "classifier/dictionary.h"

namespace NCE_ISA {

// Adds 1 to a bucket's count for each `chosen` text that has it. The dictionary must keep all
// buckets. What comes only inside possible secrets (secret_finder.h) is added to `secret_counts`.
//
// Several threads may add to the same counts at once.
void count_buckets(const Dictionary& dictionary, const Texts& texts, In<i64> chosen,
                   Out<u32> counts, Out<u32> secret_counts);

}  // namespace NCE_ISA
