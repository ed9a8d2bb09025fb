// A block's BLOCK_WORDS *centre* words learn together, so that nearly all the work is small matrix
// products on rows that are in the cache.
//
//               the hidden vector of a centre word       its true targets
//   skip-gram   its own input vector                     its neighbours
//   CBOW        the mean of its neighbours' inputs       itself
//
// So one side of the model covers a *margin* of `window` more words at each end of the block, and
// the other has a margin of 0. A matrix that pairs the two has a row for each word of the block and
// its margins, and a column for each centre word. Row r is the word at position r - margin, and
// pairs only with the columns from r - 2 · margin to r. The rest of such a *band* matrix is zeros,
// which the products skip by taking a *strip* of a few rows at a time.
#include "vectors/word_learner.h"

#include <cmath>

#include "simd/matmul.h"

namespace NCE_ISA {
namespace {

// The columns of a band matrix. A vector may start at the last centre word, and run on past it.
constexpr i64 BAND_COLUMNS = BLOCK_WORDS + CACHE_LINE_FLOATS;
constexpr i64 STRIP_SIZE = 6;    // the height of a matrix product's tile; it divides BLOCK_WORDS
constexpr i64 LOSS_PERIOD = 64;  // The loss is measured in one block of this many.

// Prefetches a row for writing, since another core's cache may hold it.
void prefetch_for_writing(const float* row, i64 count) {
  for (i64 i = 0; i < count; i += CACHE_LINE_FLOATS) {
    __builtin_prefetch(row + i, 1);
  }
}

// Some rows of a band matrix, and the range of columns in which they are not all zero.
struct Strip {
  i64 first_row;
  i64 end_row;
  i64 first_column;
  i64 end_column;

  i64 num_rows() const { return end_row - first_row; }
  i64 num_columns() const { return end_column - first_column; }
};

template <class Visit> void for_each_strip(i64 margin, Visit visit) {
  const i64 num_rows = BLOCK_WORDS + 2 * margin;
  for (i64 first_row = 0; first_row < num_rows; first_row += STRIP_SIZE) {
    const i64 end_row = min(first_row + STRIP_SIZE, num_rows);
    visit(Strip{.first_row = first_row,
                .end_row = end_row,
                .first_column = max<i64>(first_row - 2 * margin, 0),
                .end_column = min(end_row, BLOCK_WORDS)});
  }
}

// out = band · centres, where `centres` is [BLOCK_WORDS, width].
void multiply_band(View out, View band, i64 margin, View centres, i64 width) {
  for_each_strip(margin, [&](const Strip& strip) {
    matmul(out.from(strip.first_row), {}, band.from(strip.first_row, strip.first_column),
           centres.from(strip.first_column), strip.num_rows(), strip.num_columns(), width);
  });
}

// out = addend + bandᵀ · rows, where `rows` is [BLOCK_WORDS + 2 · margin, width].
void multiply_band_transposed(View out, View addend, View band, i64 margin, View rows, i64 width) {
  for (i64 first = 0; first < BLOCK_WORDS; first += STRIP_SIZE) {
    matmul(out.from(first), addend.from(first), band.from(first, first).transposed(),
           rows.from(first), STRIP_SIZE, STRIP_SIZE + 2 * margin, width);
  }
}

// Trains on one block at a time, in one thread.
class BlockLearner {
 public:
  BlockLearner(const WordModel& model, float learning_rate)
      : model(model), learning_rate(learning_rate) {
    // A neighbour's weight is the probability that word2vec's random window would reach it.
    for (i64 distance = 1; distance <= window; ++distance) {
      const float weight = float(window + 1 - distance) / float(window);
      weights_by_offset[zero_offset - distance] = weight;
      weights_by_offset[zero_offset + distance] = weight;
    }
    one_at_zero_offset[zero_offset] = 1;
  }

  // `block_words` must be readable for a window before the block, and for a block and a window
  // after it. `block_noise` must be followed by the next block's noise.
  void learn(const i32* block_words, const i32* block_noise, bool measures_loss) {
    words = block_words;
    noise = block_noise;
    weigh_neighbours();
    gather_vectors();
    compute_score_updates(measures_loss);
    compute_vector_updates();
    apply_updates();
  }

  double measured_loss = 0;
  double measured_pairs = 0;

 private:
  // The target rows are the true targets, and then the noise.
  i32 target_word(i64 row) const {
    return row < num_true_targets ? words[row - target_margin] : noise[row - num_true_targets];
  }
  float* context_row(i64 word) const { return &model.contexts[word * width]; }
  float* input_row(i64 row) const { return &model.inputs[row * width]; }
  float* memo_mean(i64 memo) const { return &model.memos[2 * memo * width]; }
  float* memo_pending(i64 memo) const { return memo_mean(memo) + width; }
  In<i32> bag(i64 word) const {
    return model.bag_rows.first(model.bag_starts[word + 1]).subspan(model.bag_starts[word]);
  }

  // Fills the band `neighbour_weights`, and sums its columns into `pair_totals`. Words in different
  // lines are not neighbours.
  void weigh_neighbours() {
    i64 line = 0;
    for (i64 row = 0; row < BLOCK_WORDS + 2 * window; ++row) {
      // A line end is a line of its own, so it has no neighbours.
      const auto is_line_end = i64{words[row - window] == model.end_id};
      line_numbers[row] = float(line + is_line_end);
      line += 2 * is_line_end;
    }
    copy(centre_line_numbers.data(), &line_numbers[window], BLOCK_WORDS);

    fill(pair_totals.data(), BAND_COLUMNS);
    for_each_strip(window, [&](const Strip& strip) {
      for (i64 column = strip.first_column; column < strip.end_column; column += LANES) {
        Floats totals = load(&pair_totals[column]);
        for (i64 row = strip.first_row; row < strip.end_row; ++row) {
          const i64 offset = column - (row - window);  // from this word to the first lane's centre
          const Floats weights = load(&centre_line_numbers[column]) == line_numbers[row]
                                     ? load(&weights_by_offset[zero_offset + offset])
                                     : Floats{};
          store(neighbour_weights[row] + column, weights);
          totals += weights;
        }
        store(&pair_totals[column], totals);
      }
    });
  }

  // Fills `hidden`, `hidden_columns` and `targets` from the tables. Under CBOW it also turns each
  // of `pair_totals` into 1 or 0.
  void gather_vectors() {
    const View input_vectors = model.is_cbow ? neighbour_inputs : hidden;
    for (i64 row = 0; row < num_inputs; ++row) {
      read_input_vector(words[row - input_margin], input_vectors[row]);
    }
    for (i64 row = 0; row < num_targets; ++row) {
      copy(targets[row], context_row(target_word(row)), width);
    }
    if (model.is_cbow) {
      multiply_band_transposed(hidden, {}, neighbour_weights, window, neighbour_inputs, width);
      for (i64 centre = 0; centre < BLOCK_WORDS; ++centre) {
        rescale(hidden[centre], width, 1 / max(pair_totals[centre], 1e-9F));
        // Under CBOW a centre word makes one pair, provided that it has any neighbours.
        pair_totals[centre] = float(pair_totals[centre] > 0);
      }
    }
    transpose(hidden_columns, hidden, BLOCK_WORDS, model.dim);
  }

  // Fills `score_updates` with minus the learning rate times the loss's gradient for each score. A
  // pair's *score* is hidden vector · target's vector, and odds = exp(score + the target's offset).
  //
  //                  loss                 minus its gradient
  //   a true pair    ln(1 + 1 / odds)     1 / (1 + odds)
  //   a noise pair   ln(1 + odds)         -odds / (1 + odds)
  //
  // The scores are written to `score_updates` first, and replaced there. Meanwhile it prefetches
  // the next block's targets.
  void compute_score_updates(bool measures_loss) {
    Floats losses{};
    for_each_strip(target_margin, [&](const Strip& strip) {
      matmul(score_updates.from(strip.first_row, strip.first_column), {},
             targets.from(strip.first_row), hidden_columns.from(0, strip.first_column),
             strip.num_rows(), model.dim, strip.num_columns());
      for (i64 row = strip.first_row; row < strip.end_row; ++row) {
        prefetch_for_writing(context_row(words[BLOCK_WORDS + row - target_margin]), width);
        const float offset = model.offsets[target_word(row)];
        float* scores = score_updates[row];
        for (i64 column = strip.first_column; column < strip.end_column; column += LANES) {
          const Floats weights = true_pair_weights(row, column);
          const Floats odds = exp(load(scores + column) + offset);
          store(scores + column, weights * learning_rate / (1 + odds));
          if (measures_loss) {
            losses += weights * log(1 + 1 / odds);
          }
        }
      }
    });

    // Every centre word meets all the noise, with a weight in proportion to its true pairs.
    const View noise_updates = score_updates.from(num_true_targets);
    matmul(noise_updates, {}, targets.from(num_true_targets), hidden_columns, num_draws, model.dim,
           BLOCK_WORDS);
    const float draw_weight = model.noise_ratio / float(num_draws);
    const float negative_rate = -learning_rate;
    for (i64 draw = 0; draw < num_draws; ++draw) {
      prefetch_for_writing(context_row(noise[num_draws + draw]), width);
      const float offset = model.offsets[noise[draw]];
      float* scores = noise_updates[draw];
      for (i64 column = 0; column < BLOCK_WORDS; column += LANES) {
        const Floats weights = load(&pair_totals[column]) * draw_weight;
        const Floats odds = exp(load(scores + column) + offset);
        store(scores + column, weights * negative_rate * odds / (1 + odds));
        if (measures_loss) {
          losses += weights * log(1 + odds);
        }
      }
    }

    if (measures_loss) {
      measured_loss += reduce_sum(losses);
      for (i64 centre = 0; centre < BLOCK_WORDS; ++centre) {
        measured_pairs += pair_totals[centre];
      }
    }
  }

  // Returns the weights of a true target's pairs with the centre words from `column` on.
  Floats true_pair_weights(i64 row, i64 column) const {
    if (model.is_cbow) {
      return load(&one_at_zero_offset[zero_offset + column - row]) * load(&pair_totals[column]);
    }
    return load(neighbour_weights[row] + column);
  }

  // Backpropagates `score_updates` to the hidden vectors, the targets and, under CBOW, the inputs.
  // Meanwhile it prefetches the next block's inputs.
  void compute_vector_updates() {
    const View noise_updates = score_updates.from(num_true_targets);
    const View noise_vectors = targets.from(num_true_targets);
    for (i64 first = 0; first < BLOCK_WORDS; first += STRIP_SIZE) {
      for (i64 centre = first; centre < first + STRIP_SIZE; ++centre) {
        prefetch_input_vector(words[BLOCK_WORDS + input_margin + centre]);
      }
      matmul(hidden_updates.from(first), {}, noise_updates.transposed().from(first), noise_vectors,
             STRIP_SIZE, num_draws, width);
    }
    multiply_band_transposed(hidden_updates, hidden_updates, score_updates, target_margin, targets,
                             width);

    matmul(target_updates.from(num_true_targets), {}, noise_updates, hidden, num_draws, BLOCK_WORDS,
           width);
    multiply_band(target_updates, score_updates, target_margin, hidden, width);
    if (model.is_cbow) {
      // As in word2vec, a neighbour's update is not divided by the number of neighbours.
      multiply_band(neighbour_updates, neighbour_weights, window, hidden_updates, width);
    }
  }

  // Adds the updates to the tables. A line end in the text is never trained.
  void apply_updates() {
    for (i64 row = 0; row < num_targets; ++row) {
      const i64 word = target_word(row);
      if (word != model.end_id || row >= num_true_targets) {
        clip_update(target_updates[row], model.context_rates[word]);
        add(context_row(word), target_updates[row], width, model.context_rates[word]);
      }
    }
    const View input_updates = model.is_cbow ? neighbour_updates : hidden_updates;
    for (i64 row = 0; row < num_inputs; ++row) {
      const i64 word = words[row - input_margin];
      const i64 memo = model.memo_indices[word];
      if (memo != NONE) {
        clip_update(input_updates[row], model.memo_rates[memo]);
        add(memo_mean(memo), input_updates[row], width, model.memo_rates[memo]);
        add(memo_pending(memo), input_updates[row], width);
      } else if (word != model.end_id) {
        clip_update(input_updates[row], mean_input_rate(word));
        update_bag(word, input_updates[row]);
      }
    }
  }

  // Shortens an update if, with that factor on the rate, it would move a vector by over `max_step`.
  void clip_update(float* update, float rate_factor) const {
    const float squared_step = rate_factor * rate_factor * dot(update, update, width);
    if (squared_step > model.max_step * model.max_step) {
      rescale(update, width, model.max_step / std::sqrt(squared_step));
    }
  }

  // Returns the factor on the rate of a word's input vector, which is the mean over its bag.
  float mean_input_rate(i64 word) const {
    const In<i32> rows = bag(word);
    float total = 0;
    for (const i64 row : rows) {
      total += model.input_rates[row];
    }
    return total / float(len(rows));
  }

  // Writes a word's input vector to `to`. A memo that is due is first synchronised with its bag.
  void read_input_vector(i64 word, float* to) const {
    const i64 memo = model.memo_indices[word];
    if (memo == NONE) {
      average_bag(word, to);
      return;
    }
    if (model.memo_uses_left[memo] <= 0) {
      model.memo_uses_left[memo] = model.memo_periods[memo];
      update_bag(word, memo_pending(memo));
      fill(memo_pending(memo), width);
      average_bag(word, memo_mean(memo));
    }
    --model.memo_uses_left[memo];
    copy(to, memo_mean(memo), width);
  }

  void prefetch_input_vector(i64 word) const {
    const i64 memo = model.memo_indices[word];
    if (memo != NONE) {
      prefetch_for_writing(memo_mean(memo), 2 * width);
    }
    if (memo == NONE || model.memo_uses_left[memo] <= 0) {
      for (const i64 row : bag(word)) {
        prefetch_for_writing(input_row(row), width);
      }
    }
  }

  void average_bag(i64 word, float* to) const {
    const In<i32> rows = bag(word);
    const float row_weight = 1 / float(len(rows));
    for (i64 i = 0; i < width; i += LANES) {
      Floats sums{};
      for (const i64 row : rows) {
        sums += load(input_row(row) + i);
      }
      store(to + i, sums * row_weight);
    }
  }

  // As in fastText, each row of the bag gets the whole update.
  void update_bag(i64 word, const float* update) const {
    for (const i64 row : bag(word)) {
      add(input_row(row), update, width, model.input_rates[row]);
    }
  }

  const WordModel model;
  const float learning_rate;
  const i64 width = padded(model.dim);
  const i64 window = model.window;
  const i64 num_draws = model.draws_per_block;
  const i64 input_margin = model.is_cbow ? window : 0;
  const i64 target_margin = model.is_cbow ? 0 : window;
  const i64 num_inputs = BLOCK_WORDS + 2 * input_margin;
  const i64 num_true_targets = BLOCK_WORDS + 2 * target_margin;
  const i64 num_targets = num_true_targets + num_draws;
  const i64 max_rows = BLOCK_WORDS + 2 * window + STRIP_SIZE + num_draws;

  // Entry zero_offset + d of these is for two words that are d apart. A vector that is loaded from
  // one of them has the values for one word with LANES consecutive centre words.
  const i64 zero_offset = window + BAND_COLUMNS;
  AlignedFloats weights_by_offset = AlignedFloats(2 * zero_offset);
  AlignedFloats one_at_zero_offset = AlignedFloats(2 * zero_offset);

  // The block in hand.
  const i32* words = nullptr;
  const i32* noise = nullptr;
  AlignedFloats line_numbers = AlignedFloats(max_rows);  // of each row of `neighbour_weights`
  // For each centre word. The padding is in no line, so it has no pairs.
  AlignedFloats centre_line_numbers = AlignedFloats(BAND_COLUMNS, -1);
  AlignedFloats pair_totals = AlignedFloats(BAND_COLUMNS);  // the total weight of its true pairs
  Matrix neighbour_weights{max_rows, BAND_COLUMNS};
  Matrix score_updates{max_rows, BAND_COLUMNS};  // a band for the true targets, then the noise
  Matrix neighbour_inputs{max_rows, width};      // for CBOW only
  Matrix neighbour_updates{max_rows, width};
  Matrix targets{max_rows, width};
  Matrix target_updates{max_rows, width};
  Matrix hidden{BLOCK_WORDS, width};
  Matrix hidden_updates{BLOCK_WORDS, width};
  Matrix hidden_columns{width, BAND_COLUMNS};  // the transpose of `hidden`
};

}  // namespace

void WordModel::check() const {
  const i64 width = padded(dim);
  const i64 num_words = len(offsets);
  const i64 num_input_rows = len(input_rates);
  const i64 num_memos = len(memo_periods);
  require(dim > 0 && window > 0 && draws_per_block > 0 && end_id >= 0 && end_id < num_words);
  require(len(inputs) == num_input_rows * width);
  require(len(contexts) == num_words * width && len(context_rates) == num_words);
  require(len(memos) == 2 * num_memos * width && len(memo_rates) == num_memos);
  require(len(memo_indices) == num_words && len(memo_uses_left) == num_memos);
  require(len(bag_starts) == num_words + 1 && std::ranges::is_sorted(bag_starts));
  require_within(bag_starts, 0, len(bag_rows) + 1);
  require_within(bag_rows, 0, num_input_rows);
  require_within(memo_indices, NONE, num_memos);
}

std::tuple<double, double> WordModel::learn(In<i32> words, In<i32> noise,
                                            float learning_rate) const {
  const i64 num_blocks = ceil_div(len(words), BLOCK_WORDS);
  require(len(noise) == num_blocks * draws_per_block);
  require_within(words, 0, len(offsets));
  require_within(noise, 0, len(offsets));

  // Pad the words with line ends, and the noise with one more block's, for reads beyond a block.
  const i64 padding = 2 * BLOCK_WORDS + window;
  vector<i32> padded_words(len(words) + 2 * padding, i32(end_id));
  std::ranges::copy(words, padded_words.begin() + padding);
  vector<i32> padded_noise(len(noise) + draws_per_block);
  std::ranges::copy(noise, padded_noise.begin());

  BlockLearner learner(*this, learning_rate);
  for (i64 block = 0; block < num_blocks; ++block) {
    learner.learn(&padded_words[padding + block * BLOCK_WORDS],
                  &padded_noise[block * draws_per_block], block % LOSS_PERIOD == 0);
  }
  return {learner.measured_loss, learner.measured_pairs};
}

}  // namespace NCE_ISA
