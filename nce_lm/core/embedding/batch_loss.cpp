#include "embedding/batch_loss.h"

#include "training/nce_loss.h"

namespace NCE_ISA {

double rank_within_batch(Out<float> scores, i64 size) {
  require(size > 1 && len(scores) == size * size);
  // Every column is as likely as noise as any other, so no score needs a correction.
  const AlignedFloats no_offsets(padded(size));
  AlignedFloats counts(padded(size));
  std::fill_n(counts.begin(), size, 1);
  const Noise noise{counts.data(), no_offsets.data(), size};

  AlignedFloats terms(padded(size));
  double total_loss = 0;
  for (i64 target = 0; target < size; ++target) {
    const Out<float> row = scores.subspan(target * size, size);
    std::ranges::copy(row, terms.begin());
    counts[target] = 0;
    const NceTarget scored{.score = row[target], .delta = row[target], .noise_index = size};
    const NceLoss result = compute_nce_loss(RANKING, 0, noise, terms.data(), scored);
    counts[target] = 1;

    for (i64 column = 0; column < size; ++column) {
      row[column] = float(result.noise_factor) * terms[column];
    }
    row[target] = float(result.target_gradient);
    total_loss += result.loss;
  }
  return total_loss / double(size);
}

}  // namespace NCE_ISA
