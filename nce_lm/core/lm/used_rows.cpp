#include "lm/used_rows.h"

namespace NCE_ISA {
namespace {

// Returns the thread that updates a table row, by a hash of its key.
i64 owner_of_row(RowKey key, i64 num_threads) {
  const u32 hash = u32(key.packed) * HASH_FACTORS[2];
  return (i64{hash} * num_threads) >> 32;
}

}  // namespace

UsedRows::UsedRows(const TrainingSetup& setup, i64 max_rows)
    : setup(setup),
      max_rows(max_rows),
      vectors(Matrix::with_odd_stride(max_rows, setup.settings.dim)),
      gradients(Matrix::with_odd_stride(max_rows, setup.settings.dim)),
      score_offsets(max_rows),
      gradients_by_owner(setup.settings.num_shards) {}

void UsedRows::gather(i64 count) {
  const i64 dim = setup.settings.dim;
  for (i64 row = 0; row < count; ++row) {
    prefetch_row(table_vector(min(row + ROW_PREFETCH_DISTANCE, count - 1)), dim);
    copy(vectors[row], table_vector(row), dim);
  }
}

void UsedRows::prepare_outputs() {
  const float gamma = setup.parameters[GAMMA].weights[0];
  for (i64 row = num_inputs; row < list.size(); ++row) {
    score_offsets[row] = setup.log_unigram[list[row].word()] - gamma;
  }
  for (i64 row = num_inputs; row < list.size(); ++row) {
    fill(gradients[row], setup.settings.dim);
  }
}

void UsedRows::sort_by_owner() {
  for (vector<RowGradient>& owned : gradients_by_owner) {
    owned.clear();
  }
  const bool is_tied = len(setup.tables) == 1;
  const i64 num_threads = len(gradients_by_owner);
  for (i64 row = 0; row < list.size(); ++row) {
    const RowKey key = is_tied ? RowKey::input(list[row].word()) : list[row];
    gradients_by_owner[owner_of_row(key, num_threads)].push_back({key, gradients[row]});
  }
}

}  // namespace NCE_ISA
