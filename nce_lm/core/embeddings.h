// Skip-gram and CBOW. `vectors/batched.py` is the same loss in torch.
//
// It takes the words a block at a time. A block meets its neighbours in a band of one matrix, and
// its noise in the rows below that. So nearly all the work is small matrix products on rows that
// are in the cache.
#pragma once

#include <tuple>

#include "matmul.h"

namespace NCE_ISA {

constexpr i64 BLOCK_WORDS = 48;  // that share their noise

// The words of the spans that subsampling keeps, with a line end after each span, and `draws` noise
// words for each block. `keep` is out of 2³⁰, and `kept_to` and `aliases` are an alias table.
std::tuple<vector<i32>, vector<i32>> subsample(In<i32> corpus, In<i64> spans, i64 seed, i64 end_id,
                                               i64 draws, In<i32> keep, In<double> kept_to,
                                               In<i32> aliases);

// The model, which all threads change without locks. A word's input is the mean of its *bag* of
// rows. A frequent word has a *memo* of two rows: that mean, and the change that the bag is owed.
struct WordModel {
  i64 dim, window, draws, end_id;
  bool is_cbow;
  float ratio;  // the noise words that each pair stands against
  Out<float> inputs, contexts, memos;
  In<float> input_rates, context_rates, memo_rates, offsets;
  In<i32> bag_starts, bag_rows, memo_of, periods;
  Out<i32> uses_left;

  void check() const;
  // Returns the loss and the pairs of a sample of the blocks.
  std::tuple<double, double> learn(In<i32> words, In<i32> noise, float rate) const;
};

}  // namespace NCE_ISA
