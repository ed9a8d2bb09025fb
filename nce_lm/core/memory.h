// A document's memory of its recent words, pairs and triples. `inference/memory.py` mixes it in.
#pragma once

#include "common.h"

namespace NCE_ISA {

constexpr i64 MEMORY_WINDOW = 3072;      // tokens that are remembered
constexpr i64 LONGEST_MEMORY = 1 << 15;  // stretch: the counts' scale grows, and must stay finite

// A stretch is three numbers: where its history starts, its first token, and its end. For each
// token there are the four parts' probabilities, their totals, and two measures of recent help.
vector<float> recall(In<i32> ids, In<float> chances, In<i64> stretches);

}  // namespace NCE_ISA
