#include "lm/shard_noise.h"

namespace NCE_ISA {
namespace {

// Replaces each q in a padded row by its correction, ln(noise_ratio · q).
inline void convert_to_corrections(float* probs, i64 count, double noise_ratio) {
  const auto log_noise_ratio = float(std::log(noise_ratio));
  for (i64 i = 0; i < count; i += LANES) {
    const Floats values = load(probs + i);
    store(probs + i, if_positive(values, log(values) + log_noise_ratio));
  }
}

// Noise that all the batch's tokens share. Its distinct words come first among the output rows, and
// each is weighted by the number of times that it was drawn.
//
// Under IN_BATCH the draws are the batch's targets. A sequence must not have its own targets as
// noise, so each sequence then has weights of its own.
class SharedNoise final : public ShardNoise {
 public:
  SharedNoise(const ShardRange& range, UsedRows& rows, i64 max_words)
      : ShardNoise(max_words),
        setup(rows.setup),
        settings(setup.settings),
        range(range),
        rows(rows),
        is_in_batch(settings.noise_source == IN_BATCH),
        draws(is_in_batch ? 0 : settings.num_noise_samples),
        counts(max_words),
        weights(is_in_batch ? range.num_sequences : 1, max_words),
        corrections(padded(rows.max_rows)),
        delta_offsets(padded(max_words)),
        vectors(max_words, settings.dim, settings.use_bf16) {}

  void list_rows(const Batch& batch) override {
    setup.sampler.draw(batch.first_noise_counter(), /*previous_word=*/0, draws);
    std::ranges::fill(counts, 0);
    for (const i32 word : is_in_batch ? batch.targets : In<i32>(draws)) {
      ++counts[find_or_append(word)];
    }
    num_words = rows.list.size() - rows.num_inputs;
  }

  void prepare(const Batch& batch) override {
    const i64 num_outputs = rows.list.size() - rows.num_inputs;
    for (i64 index = 0; index < num_outputs; ++index) {
      corrections[index] = setup.sampler.base_probs[rows.list[rows.num_inputs + index].word()];
    }
    convert_to_corrections(corrections.data(), num_outputs, settings.noise_ratio);
    for (i64 index = 0; index < num_words; ++index) {
      delta_offsets[index] = rows.score_offsets[rows.num_inputs + index] - corrections[index];
    }
    rows.gather(rows.num_inputs + num_words);
    vectors.set_rows(rows.vectors.from(rows.num_inputs), 0, num_words);

    if (!is_in_batch) {
      set_weights(0);
      return;
    }
    for (i64 sequence = 0; sequence < range.num_sequences; ++sequence) {
      add_to_counts(batch, sequence, -1);
      set_weights(sequence);
      add_to_counts(batch, sequence, 1);
    }
  }

  void forward(View hidden, i64 /*first_token*/, i64 count) override {
    vectors.multiply_transposed(products, {}, hidden, count, num_words, settings.dim);
  }

  TokenNoise for_token(i64 token, i64 target_row) override {
    const i64 target_index = target_row - rows.num_inputs;
    return {.noise = {.counts = weights[is_in_batch ? token % range.num_sequences : 0],
                      .delta_offsets = delta_offsets.data(),
                      .size = num_words,
                      .corrections = corrections.data()},
            .target_correction = corrections[target_index],
            .target_index = target_index};
  }

  void backward(View hidden, View d_hidden, i64 /*first_token*/, i64 count) override {
    const View d_products = products;
    vectors.multiply(d_hidden, d_hidden, d_products, count, num_words, settings.dim);
    add_product(settings.use_bf16, rows.gradients.from(rows.num_inputs), d_products.transposed(),
                hidden, num_words, count, settings.dim);
  }

 private:
  // Returns a word's index among the output rows.
  i64 find_or_append(i64 word) {
    return rows.list.find_or_append(RowKey::output(word)) - rows.num_inputs;
  }

  // Adds `change` to the count of each target of one of the shard's sequences.
  void add_to_counts(const Batch& batch, i64 sequence, i32 change) {
    for (i64 token = sequence; token < range.num_tokens; token += range.num_sequences) {
      counts[find_or_append(batch.targets[range.batch_indices[token]])] += change;
    }
  }

  // Fills one row of `weights`, with its padding, from the counts.
  void set_weights(i64 row) {
    fill(weights[row], padded(num_words));
    const float draw_weight = settings.draw_weight();
    for (i64 index = 0; index < num_words; ++index) {
      weights[row][index] = float(counts[index]) * draw_weight;
    }
  }

  const TrainingSetup& setup;
  const TrainerSettings& settings;
  const ShardRange& range;
  UsedRows& rows;
  const bool is_in_batch;
  vector<i32> draws;
  i64 num_words = 0;  // that are distinct

  // These have an entry for each distinct noise word, and `corrections` also for each other target.
  vector<i32> counts;
  Matrix weights;
  vector<float> corrections;
  vector<float> delta_offsets;
  RightOperand vectors;
};

// Noise that each token draws for itself, so that it can depend on the token's previous word.
class PerTokenNoise final : public ShardNoise {
 public:
  PerTokenNoise(const ShardRange& range, UsedRows& rows)
      : ShardNoise(rows.setup.settings.num_noise_samples),
        setup(rows.setup),
        range(range),
        rows(rows),
        dim(setup.settings.dim),
        num_draws(setup.settings.num_noise_samples),
        words(num_draws + 1),
        all_noise_rows(range.num_tokens * num_draws),
        corrections(range.num_tokens, num_draws + 1),
        weights(padded(num_draws)),
        delta_offsets(padded(num_draws)) {}

  void list_rows(const Batch& batch) override {
    for (i64 token = 0; token < range.num_tokens; ++token) {
      const i64 batch_index = range.batch_indices[token];
      const i64 previous_word = batch.inputs[batch_index];
      const u64 first_counter = batch.first_noise_counter() + batch_index * num_draws;
      setup.sampler.draw(first_counter, previous_word, Out<i32>(words).first(num_draws));
      words[num_draws] = batch.targets[batch_index];
      setup.sampler.compute_probs(previous_word, words, corrections[token]);
      convert_to_corrections(corrections[token], len(words), setup.settings.noise_ratio);
      std::copy_n(words.begin(), num_draws, &all_noise_rows[token * num_draws]);
    }
    // This has a loop of its own because its branches are hard to predict, and would stop the waits
    // for memory in the loop above from overlapping.
    for (i32& word_then_row : all_noise_rows) {
      word_then_row = rows.list.find_or_append(RowKey::output(word_then_row));
    }
  }

  void prepare(const Batch& /*batch*/) override { rows.gather(rows.num_inputs); }

  void forward(View hidden, i64 first_token, i64 count) override {
    for (i64 row = 0; row < count; ++row) {
      const In<i32> noise_rows = noise_rows_of(first_token + row);
      const In<i32> next_rows = noise_rows_of(min(first_token + row + 1, range.num_tokens - 1));
      const auto multiply = [&](i64 draw) {
        prefetch_row(rows.table_vector(next_rows[draw]), dim);
        return dot_by_lane(hidden[row], rows.table_vector(noise_rows[draw]), dim);
      };
      reduce_each(num_draws, multiply, SUM, products[row]);
    }
  }

  // The loss expects the target at most once among the noise words. So if several draws have hit
  // the target, the first takes the weight of all.
  TokenNoise for_token(i64 token, i64 target_row) override {
    const In<i32> noise_rows = noise_rows_of(token);
    const float draw_weight = setup.settings.draw_weight();
    i64 target_index = num_draws;
    for (i64 draw = 0; draw < num_draws; ++draw) {
      delta_offsets[draw] = rows.score_offsets[noise_rows[draw]] - corrections[token][draw];
      weights[draw] = draw_weight;
      if (noise_rows[draw] == target_row) {
        target_index = min(target_index, draw);
        weights[draw] = 0;
        weights[target_index] += draw_weight;
      }
    }
    return {.noise = {.counts = weights.data(),
                      .delta_offsets = delta_offsets.data(),
                      .size = num_draws,
                      .corrections = corrections[token]},
            .target_correction = corrections[token][num_draws],
            .target_index = target_index};
  }

  void backward(View hidden, View d_hidden, i64 first_token, i64 count) override {
    for (i64 row = 0; row < count; ++row) {
      const In<i32> noise_rows = noise_rows_of(first_token + row);
      const In<i32> next_rows = noise_rows_of(min(first_token + row + 1, range.num_tokens - 1));
      for (i64 draw = 0; draw < num_draws; ++draw) {
        prefetch_row(rows.gradients[next_rows[draw]], dim);
        const float d_product = products[row][draw];
        add(d_hidden[row], rows.table_vector(noise_rows[draw]), dim, d_product);
        add(rows.gradients[noise_rows[draw]], hidden[row], dim, d_product);
      }
    }
  }

 private:
  In<i32> noise_rows_of(i64 token) const {
    return In<i32>(all_noise_rows).subspan(token * num_draws, num_draws);
  }

  const TrainingSetup& setup;
  const ShardRange& range;
  UsedRows& rows;
  const i64 dim;
  const i64 num_draws;  // for each token

  vector<i32> words;           // one token's draws, and then its target
  vector<i32> all_noise_rows;  // [tokens, draws]: indices into the used rows
  Matrix corrections;          // [tokens, draws + 1], in the order of `words`
  // These two are for the token that `for_token` was last asked about.
  vector<float> weights;
  vector<float> delta_offsets;
};

}  // namespace

i64 max_noise_rows(const TrainingSetup& setup, const ShardRange& range) {
  const TrainerSettings& settings = setup.settings;
  i64 num_draws = settings.num_noise_samples;
  if (settings.noise_source == DRAWN_FOR_TOKEN) {
    num_draws *= range.num_tokens;
  } else if (settings.noise_source == IN_BATCH) {
    num_draws = settings.window * settings.num_sequences;
  }
  return min(num_draws, len(setup.log_unigram));
}

std::unique_ptr<ShardNoise> make_shard_noise(const ShardRange& range, UsedRows& rows) {
  if (rows.setup.settings.noise_source == DRAWN_FOR_TOKEN) {
    return std::make_unique<PerTokenNoise>(range, rows);
  }
  return std::make_unique<SharedNoise>(range, rows, max_noise_rows(rows.setup, range));
}

}  // namespace NCE_ISA
