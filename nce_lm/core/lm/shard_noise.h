// The noise words of one shard of a batch: drawing them, scoring them, and their gradients.
//
// Noise that the tokens share is scored by matrix products. Noise that each token draws for itself
// is scored a row at a time. The shard's pass calls either kind through `ShardNoise`.
#pragma once

#include <memory>

#include "lm/used_rows.h"

namespace NCE_ISA {

// The tokens that go through the output layer and the gate together, forwards and then backwards.
constexpr i64 OUTPUT_BLOCK_SIZE = 96;

// What the loss needs to know of a token's noise.
struct TokenNoise {
  Noise noise;
  float target_correction;  // ln(noise ratio · q(target))
  i64 target_index;         // the same as `NceTarget::noise_index`
};

class ShardNoise {
 public:
  ShardNoise(const ShardNoise&) = delete;
  ShardNoise& operator=(const ShardNoise&) = delete;
  virtual ~ShardNoise() = default;

  // Draws the batch's noise, and adds its rows to the used rows. Only input rows are there so far.
  virtual void list_rows(const Batch& batch) = 0;

  // This is called when the targets' rows have been listed too. It gathers the input rows, and any
  // others that it needs.
  virtual void prepare(const Batch& batch) = 0;

  // Fills `products` for the output block of `count` tokens that have those hidden vectors.
  virtual void forward(View hidden, i64 first_token, i64 count) = 0;

  // Returns a token's noise, which is valid until the next call.
  virtual TokenNoise for_token(i64 token, i64 target_row) = 0;

  // Once `products` has been replaced by its gradient, adds to those of `hidden` and of the rows.
  virtual void backward(View hidden, View d_hidden, i64 first_token, i64 count) = 0;

  // [OUTPUT_BLOCK_SIZE, noise words]: each noise word's product with each token's hidden vector.
  Matrix products;

 protected:
  explicit ShardNoise(i64 max_words)
      : products(Matrix::with_odd_stride(OUTPUT_BLOCK_SIZE, max_words)) {}
};

// Returns the most distinct noise words that a shard can have.
i64 max_noise_rows(const TrainingSetup& setup, const ShardRange& range);

// Returns the kind of noise that the settings ask for. It keeps a reference to `rows`.
std::unique_ptr<ShardNoise> make_shard_noise(const ShardRange& range, UsedRows& rows);

}  // namespace NCE_ISA
