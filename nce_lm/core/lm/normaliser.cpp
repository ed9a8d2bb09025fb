#include "lm/normaliser.h"

#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 SCORE_BLOCK = 64;  // the tokens, and the words, whose scores are computed together
constexpr i64 MAX_HEAD_SIZE = 1 << 16;
// Up to this dim the head stays in fp32, since in int8 it can move a perplexity by over 0.5%.
constexpr i64 MAX_NARROW_DIM = 64;

// Writes ln Σ exp over the `num_outputs` outputs of `layer`, for at most SCORE_BLOCK hidden
// vectors. `log_sums` must be padded, and `scores` is a workspace of [SCORE_BLOCK, num_outputs].
void log_sum_exp_outputs(const LinearLayer& layer, i64 num_outputs, View hidden, i64 num_tokens,
                         bool use_int8, View scores, float* log_sums) {
  layer.apply(scores, hidden, num_tokens, use_int8);
  alignas(CACHE_LINE_BYTES) std::array<float, SCORE_BLOCK> maxima;
  with_known_width(round_up(num_outputs, LANES), [&](auto width) {
    const auto lane_maxima = [&](i64 token) { return max_score_by_lane(scores[token], width); };
    reduce_each(num_tokens, lane_maxima, MAXIMUM, maxima.data());
    const auto lane_sums = [&](i64 token) {
      return sum_exp_by_lane(scores[token], width, maxima[token]);
    };
    reduce_each(num_tokens, lane_sums, SUM, log_sums);
  });
  for (i64 i = 0; i < num_tokens; i += LANES) {
    store(log_sums + i, load(&maxima[i]) + log(load(log_sums + i)));
  }
}

Normaliser::Method choose_method(In<float> head_offsets, float constant_log_z) {
  if (!head_offsets.empty()) {
    return Normaliser::HEAD;
  }
  return std::isnan(constant_log_z) ? Normaliser::WORD_SUM : Normaliser::CONSTANT;
}

}  // namespace

Normaliser::Normaliser(const Model& model, In<float> head_vectors, In<float> head_offsets,
                       In<float> shortlist_weights, float constant_log_z, bool charges_spelling,
                       bool use_int8)
    : model(model),
      method(choose_method(head_offsets, constant_log_z)),
      charges_spelling(charges_spelling),
      use_int8(use_int8),
      head_size(len(head_offsets)),
      constant_log_z(constant_log_z),
      shortlist_weights(shortlist_weights) {
  const i64 dim = model.network.dim;
  require(len(head_vectors) == head_size * dim && head_size <= MAX_HEAD_SIZE);
  require(shortlist_weights.empty() || len(shortlist_weights) == model.vocab_size);
  if (method == HEAD) {
    head = build_softmax_layer(head_vectors, head_offsets, dim);
    if (dim > MAX_NARROW_DIM) {
      head.quantise();
    }
  } else if (method == WORD_SUM) {
    for (i32 word = 0; word < model.vocab_size; ++word) {
      const float weight = shortlist_weights.empty() ? 1 : shortlist_weights[word];
      if (weight != 0) {
        summed_words.push_back(word);
        summed_offsets.push_back(model.score_offset(word) + std::log(weight));
      }
    }
  }
}

// It is never inlined, so that single words and running text are rounded in the same way.
[[gnu::noinline]] void Normaliser::normalise(In<i32> words, float* scores, float* log_zs) const {
  for (i64 i = 0; i < len(words); i += LANES) {
    const Floats score = load(scores + i);
    Floats log_z = load(log_zs + i);
    if (method == WORD_SUM && !shortlist_weights.empty()) {
      // The sum has the word with its weight, which may be 0. Replace that by a weight of 1.
      Floats weights{};
      for (i64 lane = 0; lane < min(len(words) - i, LANES); ++lane) {
        weights[lane] = shortlist_weights[words[i + lane]];
      }
      const Floats log_scale = maximum(log_z, score);
      const Floats own_term = exp(score - log_scale);
      const Floats other_terms = maximum(exp(log_z - log_scale) - weights * own_term, 0);
      log_z = log_scale + log(own_term + other_terms);
    } else if (method != CONSTANT) {
      log_z = maximum(log_z, score);  // Like the true Z, it is at least the word's own term.
    }
    store(log_zs + i, log_z);
    store(scores + i, score - log_z);
  }
}

LogZEstimator::LogZEstimator(const Normaliser& normaliser)
    : normaliser(normaliser),
      scores(SCORE_BLOCK, max(normaliser.head_size, SCORE_BLOCK)),
      word_vectors(SCORE_BLOCK, normaliser.model.network.dim + 1),
      hidden_columns(Matrix::with_odd_stride(normaliser.model.network.padded_dim + 1, CHUNK_SIZE)),
      max_scores(CHUNK_SIZE),
      scaled_sums(CHUNK_SIZE) {}

void LogZEstimator::estimate(View hidden, i64 num_tokens, float* log_zs) {
  switch (normaliser.method) {
    case Normaliser::HEAD:
      for (i64 first = 0; first < num_tokens; first += SCORE_BLOCK) {
        log_sum_exp_outputs(normaliser.head, normaliser.head_size, hidden.from(first),
                            min(num_tokens - first, SCORE_BLOCK), normaliser.use_int8, scores,
                            log_zs + first);
      }
      break;
    case Normaliser::CONSTANT:
      fill(log_zs, num_tokens, normaliser.constant_log_z);
      break;
    case Normaliser::WORD_SUM:
      estimate_by_word_sum(hidden, num_tokens, log_zs);
      break;
  }
}

// Computes ln Σ weight(w) · exp(w's score) over the words w.
void LogZEstimator::estimate_by_word_sum(View hidden, i64 num_tokens, float* log_zs) {
  const i64 dim = normaliser.model.network.dim;
  transpose(hidden_columns, hidden, num_tokens, dim);
  fill(hidden_columns[dim], num_tokens, 1);
  fill(scaled_sums.data(), num_tokens);
  fill(max_scores.data(), num_tokens, NEGLIGIBLE_SCORE);

  // The rare words, which have the highest ids, are added first, or rounding would lose them.
  const i64 num_words = len(normaliser.summed_words);
  for (i64 block = ceil_div(num_words, SCORE_BLOCK) - 1; block >= 0; --block) {
    const i64 first_word = block * SCORE_BLOCK;
    add_block_of_words(first_word, min(num_words - first_word, SCORE_BLOCK), num_tokens);
  }
  for (i64 i = 0; i < num_tokens; i += LANES) {
    store(log_zs + i, load(&max_scores[i]) + log(load(&scaled_sums[i])));
  }
}

void LogZEstimator::keep_all_word_vectors() {
  const i64 num_words = len(normaliser.summed_words);
  word_vectors = Matrix(num_words, normaliser.model.network.dim + 1);
  read_word_vectors(0, num_words);
  has_all_word_vectors = true;
}

// Fills the first rows of `word_vectors` from some of `summed_words`.
void LogZEstimator::read_word_vectors(i64 first_word, i64 num_words) {
  const Model& model = normaliser.model;
  const i64 dim = model.network.dim;
  for (i64 row = 0; row < num_words; ++row) {
    model.output_table.read_row(normaliser.summed_words[first_word + row], word_vectors[row]);
    word_vectors[row][dim] = normaliser.summed_offsets[first_word + row];
  }
}

// Adds some of `summed_words` to each token's running sum. Here each lane is a token.
void LogZEstimator::add_block_of_words(i64 first_word, i64 num_words, i64 num_tokens) {
  const i64 dim = normaliser.model.network.dim;
  if (!has_all_word_vectors) {
    read_word_vectors(first_word, num_words);
  }
  const View vectors = word_vectors.from(has_all_word_vectors ? first_word : 0);
  for (i64 first_token = 0; first_token < num_tokens; first_token += SCORE_BLOCK) {
    const i64 block_tokens = min(num_tokens - first_token, SCORE_BLOCK);
    matmul(scores, {}, vectors, hidden_columns.from(0, first_token), num_words, dim + 1,
           block_tokens);
    for (i64 i = 0; i < block_tokens; i += LANES) {
      float* maxima = &max_scores[first_token + i];
      float* sums = &scaled_sums[first_token + i];
      const Floats old_max = load(maxima);
      Floats new_max = old_max;
      for (i64 row = 0; row < num_words; ++row) {
        new_max = maximum(new_max, load(scores[row] + i));
      }
      Floats block_sums{};
      for (i64 row = 0; row < num_words; ++row) {
        block_sums += exp(load(scores[row] + i) - new_max);
      }
      store(sums, load(sums) * exp(old_max - new_max) + block_sums);
      store(maxima, new_max);
    }
  }
}

vector<float> compute_log_partition(In<float> hidden, In<float> vectors, In<float> offsets) {
  const i64 num_words = len(offsets);
  require(num_words > 0 && len(vectors) >= num_words && len(vectors) % num_words == 0);
  const i64 dim = len(vectors) / num_words;
  const i64 num_tokens = len(hidden) / dim;
  const LinearLayer layer = build_softmax_layer(vectors, offsets, dim);
  const Matrix scores(SCORE_BLOCK, num_words);
  vector<float> log_zs(round_up(num_tokens, SCORE_BLOCK));
  for (i64 first = 0; first < num_tokens; first += SCORE_BLOCK) {
    const View block{const_cast<float*>(&hidden[first * dim]), dim};
    log_sum_exp_outputs(layer, num_words, block, min(num_tokens - first, SCORE_BLOCK), false,
                        scores, &log_zs[first]);
  }
  log_zs.resize(num_tokens);
  return log_zs;
}

}  // namespace NCE_ISA
