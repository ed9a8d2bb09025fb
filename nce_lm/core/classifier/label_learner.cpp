#include "classifier/label_learner.h"

#include <numeric>

#include "simd/matmul.h"

namespace NCE_ISA {
namespace {

constexpr i64 ROW_PREFETCH_DISTANCE = 8;
constexpr float BIAS_RATE = 0.1F;      // Adagrad's rate for the labels' biases, chosen by judgement
constexpr float MASKED_SCORE = -1e4F;  // It makes a candidate add nothing to the loss.

// Trains on one batch at a time, in one thread.
//
// The batch's *candidates* are the labels that all its texts are scored against: the distinct noise
// labels, or every label if there is no noise. A name that starts with d_ is a gradient of the
// loss.
class BatchLearner {
 public:
  BatchLearner(const LabelModel& model, i64 num_draws, float learning_rate, u64 seed)
      : model(model), num_draws(num_draws), learning_rate(learning_rate), random_state(seed) {}

  void learn(In<i64> text_indices, In<i32> noise) {
    const i64 num_texts = len(text_indices);
    read_features(text_indices);
    embed_texts(num_texts);
    list_candidates(noise);
    gather_candidates();
    candidate_vectors.multiply_transposed(scores, {}, hidden, num_texts, len(candidates), dim);
    for (i64 row = 0; row < num_texts; ++row) {
      differentiate_text(row, choose_true_labels(text_indices[row]));
    }
    const View d_scores = scores;
    candidate_vectors.multiply(d_hidden, d_hidden, d_scores, num_texts, len(candidates), dim);
    update_candidates(d_scores, num_texts);
    update_features(num_texts);
  }

  double loss = 0;

 private:
  float* feature_row(i64 row) const { return &model.feature_table[row * dim]; }
  float* label_vector(i64 label) const { return &model.label_vectors[label * dim]; }

  // Returns 32 random bits.
  u64 next_random() {
    random_state = random_state * LCG_MULTIPLIER + 1;
    return random_state >> 32;
  }

  // Returns what turns a label's product with a hidden vector into its Δ, as nce_loss.h defines it.
  float delta_offset(i64 label) const {
    const float log_expected_draws =
        num_draws > 0 ? model.log_noise_probs[label] + log_num_draws : 0;
    return model.label_biases[label] - log_expected_draws;
  }

  // Returns a label's index among the candidates, or their number if it is not one of them.
  i64 find_candidate(i64 label) const {
    const i64 index = std::ranges::lower_bound(candidates, label) - candidates.begin();
    return index < len(candidates) && candidates[index] == label ? index : len(candidates);
  }

  // Fills `features`, `feature_offsets` and `text_scales`. It leaves out the features that are
  // dropped out, and those of possible secrets whose rows may not learn from them.
  void read_features(In<i64> text_indices) {
    features.clear();
    feature_offsets.assign(1, 0);
    text_scales.clear();
    const auto keep_threshold = u64(double(model.dropout) * 0x1p32);
    const auto collect = [&](In<WeightedRow> batch, bool is_secret) {
      i64 num_kept = len(features);
      features.resize(num_kept + len(batch));
      for (const WeightedRow feature : batch) {
        if (is_secret && model.may_learn_secrets[feature.row] == 0) {
          continue;
        }
        // The feature is always written, and kept only if the draw says so. That saves a branch.
        features[num_kept] = feature;
        num_kept += i64{next_random() >= keep_threshold};
      }
      features.resize(num_kept);
    };
    for (const i64 index : text_indices) {
      text_scales.push_back(reader.read_all(model.texts[index], collect) / (1 - model.dropout));
      feature_offsets.push_back(len(features));
    }
  }

  // Sets each text's row of `hidden` to the weighted sum of its features' rows.
  void embed_texts(i64 num_texts) {
    hidden.clear();
    for (i64 text = 0; text < num_texts; ++text) {
      for (i64 i = feature_offsets[text]; i < feature_offsets[text + 1]; ++i) {
        const i64 upcoming = features[min(i + ROW_PREFETCH_DISTANCE, len(features) - 1)].row;
        prefetch_row(feature_row(upcoming), dim);
        prefetch(&model.row_rates[upcoming]);
        add(hidden[text], feature_row(features[i].row), dim,
            text_scales[text] * features[i].weight);
      }
    }
  }

  // Fills `candidates`, in rising order, and `draw_counts`. The full softmax is the same as the
  // sampled one with every label drawn once.
  void list_candidates(In<i32> noise) {
    std::ranges::fill(draw_counts, 0);
    if (num_draws == 0) {
      candidates.resize(num_labels);
      std::iota(candidates.begin(), candidates.end(), 0);
      std::fill_n(draw_counts.begin(), num_labels, 1);
      return;
    }
    candidates.assign(noise.begin(), noise.end());
    std::ranges::sort(candidates);
    // Remove the repeats in place, and count them.
    i64 num_distinct = 0;
    for (const i32 label : candidates) {
      num_distinct += i64{num_distinct == 0 || candidates[num_distinct - 1] != label};
      candidates[num_distinct - 1] = label;
      ++draw_counts[num_distinct - 1];
    }
    candidates.resize(num_distinct);
  }

  // Fills `candidate_vectors` and `delta_offsets`.
  void gather_candidates() {
    const i64 num_candidates = len(candidates);
    for (i64 i = 0; i < num_candidates; ++i) {
      const i64 upcoming = candidates[min(i + ROW_PREFETCH_DISTANCE, num_candidates - 1)];
      prefetch_row(label_vector(upcoming), dim);
      copy(candidate_rows[i], label_vector(candidates[i]), dim);
      delta_offsets[i] = delta_offset(candidates[i]);
    }
    candidate_vectors.set_rows(candidate_rows, 0, num_candidates);
  }

  // Returns all of a text's labels, or a random one of them if the labels are exclusive.
  In<i32> choose_true_labels(i64 text_index) {
    const i64 first = model.label_offsets[text_index];
    const i64 end = model.label_offsets[text_index + 1];
    require(0 <= first && first <= end && end <= len(model.labels));
    require(first < end || !model.are_exclusive);
    In<i32> labels = model.labels.subspan(first, end - first);
    if (model.are_exclusive) {
      labels = labels.subspan(next_random() % labels.size(), 1);
    }
    require_within(labels, 0, num_labels);
    return labels;
  }

  // Adds the loss of the text in that row, replaces its scores by their gradients, and starts its
  // row of `d_hidden`. A true label that is not a candidate is updated here, at once.
  //
  // There are several `true_labels`, or none, only if the labels are not exclusive, and the
  // objective is then BINARY.
  void differentiate_text(i64 row, In<i32> true_labels) {
    const i64 num_candidates = len(candidates);
    const auto product = [&](i64 label) { return dot(hidden[row], label_vector(label), dim); };
    float* text_scores = scores[row];
    if (!model.are_exclusive) {
      // A true label that was also drawn as noise must not count as a negative example.
      for (const i64 label : true_labels) {
        const i64 candidate = find_candidate(label);
        if (candidate < num_candidates) {
          text_scores[candidate] = MASKED_SCORE;
        }
      }
    }

    // The first true label is the target of the NCE loss, which covers all the noise.
    // Without one, a target that is certain stands in, and adds nothing to the loss.
    const i64 first_label = true_labels.empty() ? NONE : true_labels[0];
    NceTarget target{.score = -MASKED_SCORE, .delta = -MASKED_SCORE, .noise_index = num_candidates};
    if (first_label != NONE) {
      const float first_product = product(first_label);
      target = {.score = first_product + model.label_biases[first_label],
                .delta = first_product + delta_offset(first_label),
                .noise_index = find_candidate(first_label)};
    }
    const Noise noise{draw_counts.data(), delta_offsets.data(), num_candidates};
    const NceLoss nce = compute_nce_loss(model.objective, 0, noise, text_scores, target);
    loss += nce.loss;
    rescale(text_scores, num_candidates, float(nce.noise_factor));

    fill(d_hidden[row], dim);
    for (const i64 label : true_labels) {
      // Each further true label gets the gradient of the binary loss's term, -ln sigmoid(Δ). That
      // term is not added to the reported `loss`.
      const float d_score = label == first_label
                                ? float(nce.target_gradient)
                                : -1 / (1 + std::exp(product(label) + delta_offset(label)));
      const i64 candidate = find_candidate(label);
      if (candidate < num_candidates) {
        text_scores[candidate] += d_score;
      } else {
        add(d_hidden[row], label_vector(label), dim, d_score);
        update_label(label, hidden[row], 1, d_score);
      }
    }
  }

  // It overwrites the first row of `d_scores`.
  void update_candidates(View d_scores, i64 num_texts) {
    const i64 num_candidates = len(candidates);
    const View d_vectors = candidate_rows;
    matmul(d_vectors, {}, d_scores.transposed(), hidden, num_candidates, num_texts, dim);
    float* d_biases = d_scores[0];
    for (i64 row = 1; row < num_texts; ++row) {
      add(d_biases, d_scores[row], num_candidates);
    }
    for (i64 i = 0; i < num_candidates; ++i) {
      update_label(candidates[i], d_vectors[i], d_biases[i]);
    }
  }

  // Takes an Adagrad step, for gradients of `factor` times `d_vector` and `d_bias`. Adagrad's steps
  // are bounded. With plain SGD both here and in the table, each could make the other's grow.
  void update_label(i64 label, const float* d_vector, float d_bias, float factor = 1) const {
    constexpr i64 VECTOR = 0;
    constexpr i64 BIAS = 1;
    float* squares = &model.gradient_squares[2 * label];
    squares[VECTOR] += factor * factor * dot(d_vector, d_vector, dim);
    squares[BIAS] += std::pow(factor * d_bias, 2.0F);
    add(label_vector(label), d_vector, dim,
        -model.output_rate * factor / std::sqrt(1 + squares[VECTOR]));
    model.label_biases[label] -= BIAS_RATE * factor * d_bias / std::sqrt(1 + squares[BIAS]);
  }

  void update_features(i64 num_texts) {
    for (i64 text = 0; text < num_texts; ++text) {
      for (i64 i = feature_offsets[text]; i < feature_offsets[text + 1]; ++i) {
        const auto [row, weight] = features[i];
        const float step = learning_rate * text_scales[text] * weight * model.row_rates[row];
        add(feature_row(row), d_hidden[text], dim, -step);
      }
    }
  }

  const LabelModel model;
  const i64 num_draws;  // for each batch, or 0 to use every label
  const float learning_rate;
  u64 random_state;
  const i64 dim = model.dim;
  const i64 num_labels = len(model.label_biases);
  const i64 max_candidates = num_draws > 0 ? num_draws : num_labels;
  const float log_num_draws = std::log(float(max<i64>(num_draws, 1)));
  FeatureReader reader{*model.dictionary};

  // For each text. Those of text t are features[feature_offsets[t]:feature_offsets[t + 1]].
  vector<WeightedRow> features;
  vector<i64> feature_offsets;
  vector<float> text_scales;
  Matrix hidden{model.batch_size, dim};
  Matrix d_hidden{model.batch_size, dim};
  Matrix scores = Matrix::with_odd_stride(model.batch_size, max_candidates);

  // For each candidate.
  vector<i32> candidates;
  vector<float> draw_counts = vector<float>(padded(max_candidates));
  vector<float> delta_offsets = vector<float>(padded(max_candidates));
  Matrix candidate_rows{padded(max_candidates), dim};  // first their vectors, then their gradients
  RightOperand candidate_vectors{max_candidates, dim, false};
};

}  // namespace

double LabelModel::learn(In<i64> chosen, In<i32> noise, float learning_rate, u64 seed) const {
  const i64 num_labels = len(label_biases);
  const i64 num_rows = dictionary->num_rows;
  require(objective != NEGATIVE, "a classifier cannot learn by negative sampling");
  require(dim > 0 && dim % CACHE_LINE_FLOATS == 0 && batch_size > 0);
  require(dictionary->alphabet != nullptr && len(label_offsets) == len(texts.offsets));
  require(len(feature_table) == num_rows * dim);
  require(len(row_rates) == num_rows && len(may_learn_secrets) == num_rows);
  require(len(label_vectors) == num_labels * dim && len(log_noise_probs) == num_labels);
  require_within(noise, 0, num_labels);

  const i64 num_batches = ceil_div(len(chosen), batch_size);
  const i64 num_draws = len(noise) / max<i64>(num_batches, 1);
  BatchLearner learner(*this, num_draws, learning_rate, seed);
  for (i64 batch = 0; batch < num_batches; ++batch) {
    const i64 first = batch * batch_size;
    learner.learn(chosen.subspan(first, min(len(chosen) - first, batch_size)),
                  noise.subspan(batch * num_draws, num_draws));
  }
  return learner.loss;
}

}  // namespace NCE_ISA
