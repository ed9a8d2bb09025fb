#include "label_learner.h"

#include <numeric>

namespace NCE_ISA {
namespace {

constexpr i64 AHEAD = 8;  // rows that are asked of the memory before they are needed
constexpr float BIAS_RATE = 0.1F;

class Learner : LabelModel {
 public:
  Learner(const LabelModel& model, i64 draws, float rate, u64 seed)
      : LabelModel(model), draws(draws), rate(rate), random(seed) {}

  void learn(In<i64> chosen, In<i32> noise) {
    const i64 count = len(chosen);
    read(chosen), gather(noise);
    candidates.transposed_times(errors, {}, hidden, count, len(words), dim);
    for (i64 row = 0; row < count; ++row) differentiate(row, chosen[row]);
    candidates.times(d_hidden, d_hidden, errors, count, len(words), dim);
    matmul(staged, {}, errors.transposed(), hidden, len(words), count, dim);
    for (i64 row = 1; row < count; ++row) add(errors[0], errors[row], len(words));
    for (i64 at = 0; at < len(words); ++at) change(words[at], staged[at], errors[0][at]);
    for (i64 row = 0; row < count; ++row) {
      for (i64 at = edges[row]; at < edges[row + 1]; ++at) {
        const auto [feature, weight] = rows[at];
        const float step = rate * scales[row] * weight * rates[feature];
        add(&table[feature * dim], d_hidden[row], dim, -step);
      }
    }
  }
  double loss = 0;

 private:
  u64 draw() { return (random = random * 6364136223846793005 + 1) >> 32; }

  // Collects the rows of the chosen texts, less those that are dropped out, and adds them up in
  // `hidden`. The rows of the nth text are `rows[edges[n]:edges[n + 1]]`.
  void read(In<i64> chosen) {
    rows.clear();
    edges.assign(1, 0);
    scales.clear();
    hidden.clear();
    const auto min_draw = u64(double(dropout) * 0x1p32);
    const auto collect = [&](In<WeightedRow> features, bool is_secret) {
      i64 num_kept = len(rows);
      rows.resize(num_kept + len(features));
      for (const WeightedRow feature : features) {
        if (is_secret && may_learn_secrets[feature.row] == 0) continue;
        rows[num_kept] = feature;
        num_kept += i64{draw() >= min_draw};
      }
      rows.resize(num_kept);
    };
    for (const i64 index : chosen) {
      scales.push_back(reader.read_all(texts[index], collect) / (1 - dropout));
      edges.push_back(len(rows));
    }
    for (i64 row = 0; row < len(chosen); ++row) {
      for (i64 at = edges[row]; at < edges[row + 1]; ++at) {
        const i64 coming = rows[min(at + AHEAD, len(rows) - 1)].row;
        prefetch_row(&table[coming * dim], dim);
        prefetch(&rates[coming]);
        add(hidden[row], &table[rows[at].row * dim], dim, scales[row] * rows[at].weight);
      }
    }
  }

  // The distinct noise labels, or all. The full softmax is the sampled one with each drawn once.
  void gather(In<i32> noise) {
    words.assign(noise.begin(), noise.end()), std::ranges::sort(words),
        std::ranges::fill(counts, 0);
    i64 distinct = 0;
    for (const i32 word : words) {
      distinct += !distinct || words[distinct - 1] != word;
      words[distinct - 1] = word, ++counts[distinct - 1];
    }
    words.resize(draws ? distinct : len(biases));
    if (!draws)
      std::iota(words.begin(), words.end(), 0), std::fill_n(counts.begin(), len(words), 1);
    for (i64 at = 0; at < len(words); ++at) {
      prefetch_row(&vectors[words[min(at + AHEAD, len(words) - 1)] * dim], dim);
      copy(staged[at], &vectors[words[at] * dim], dim), shifts[at] = shift_of(words[at]);
    }
    candidates.set(staged, 0, len(words));
  }

  float shift_of(i64 word) const { return biases[word] - (draws ? log_q[word] + log_draws : 0); }

  // Of labels that are exclusive, an example stands for one at a time. Otherwise each is a question
  // of its own, to which the noise that is none of them says no.
  void differentiate(i64 row, i64 index) {
    const i64 first = label_edges[index], end = label_edges[index + 1];
    require(0 <= first && first < end && end <= len(labels));
    const In<i32> own = are_exclusive ? labels.subspan(first + draw() % (end - first), 1)
                                      : labels.subspan(first, end - first);
    require_within(own, 0, len(biases));
    const auto place_of = [&](i64 label) {
      const i64 place = std::ranges::lower_bound(words, label) - words.begin();
      return place < len(words) && words[place] == label ? place : len(words);
    };
    const auto product = [&](i64 label) { return dot(hidden[row], &vectors[label * dim], dim); };
    float* error = errors[row];
    for (const i64 label : own.first(are_exclusive ? 0 : len(own)))
      if (place_of(label) < len(words)) error[place_of(label)] = -1e4;
    const Contrast whole = contrast(objective, 0, {counts.data(), shifts.data(), len(words)}, error,
                                    product(own[0]) + biases[own[0]],
                                    product(own[0]) + shift_of(own[0]), place_of(own[0]));
    for (i64 at = 0; at < len(words); at += LANES)
      store(error + at, load(error + at) * float(whole.of_noise));
    fill(d_hidden[row], dim), loss += whole.loss;
    for (const i64 label : own) {
      const float slope = label == own[0] ? float(whole.of_target)
                                          : -1 / (1 + std::exp(product(label) + shift_of(label)));
      if (const i64 place = place_of(label); place < len(words)) {
        error[place] += slope;
      } else {
        add(d_hidden[row], &vectors[label * dim], dim, slope), change(label, hidden[row], 1, slope);
      }
    }
  }

  // By Adagrad, whose steps are bounded. Plain steps here and in the table can feed each other.
  void change(i64 label, const float* gradient, float of_bias, float factor = 1) const {
    float* square = &squares[2 * label];
    square[0] += factor * factor * dot(gradient, gradient, dim),
        square[1] += std::pow(factor * of_bias, 2.0F);
    add(&vectors[label * dim], gradient, dim, -output_rate * factor / std::sqrt(1 + square[0]));
    biases[label] -= BIAS_RATE * factor * of_bias / std::sqrt(1 + square[1]);
  }

  const i64 draws, most = draws ? draws : len(biases);
  const float rate, log_draws = std::log(float(max<i64>(draws, 1)));
  u64 random;
  FeatureReader reader{*dictionary};
  vector<WeightedRow> rows;
  vector<i32> words;
  vector<i64> edges;
  vector<float> scales, counts = vector<float>(padded(most)), shifts = counts, terms = counts;
  Matrix hidden{batch, dim}, d_hidden{batch, dim}, staged{padded(most), dim};
  Matrix errors = Matrix::skewed(batch, most);
  Factor candidates{most, dim, false};
};

}  // namespace

double LabelModel::learn(In<i64> chosen, In<i32> noise, float rate, u64 seed) const {
  require(dim > 0 && dim % LINE == 0 && batch > 0 && len(label_edges) == len(texts.edges));
  require(dictionary->alphabet != nullptr && len(may_learn_secrets) == len(rates));
  require(len(rates) == dictionary->num_rows && len(table) == len(rates) * dim);
  require(len(vectors) == len(biases) * dim && len(log_q) == len(biases));
  require_within(noise, 0, len(biases));
  const i64 draws = len(noise) / max<i64>(padded(len(chosen), batch) / batch, 1);
  Learner learner(*this, draws, rate, seed);
  for (i64 first = 0; first < len(chosen); first += batch)
    learner.learn(chosen.subspan(first, min(len(chosen) - first, batch)),
                  noise.subspan(first / batch * draws, draws));
  return learner.loss;
}

}  // namespace NCE_ISA
