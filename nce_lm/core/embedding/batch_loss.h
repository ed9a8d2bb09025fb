// Ranking NCE in which the rest of a batch is the noise, which is also known as InfoNCE.
#pragma once

#include "common.h"

namespace NCE_ISA {

// `scores` is [size, size]. Row i has the score of its target in column i, and those of its noise
// in the others. Replaces each score by the gradient of its row's loss, and returns the mean loss.
double rank_within_batch(Out<float> scores, i64 size);

}  // namespace NCE_ISA
