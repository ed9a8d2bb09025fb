#include "classifier.h"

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
      for (i64 at = edges[row]; at < edges[row + 1]; ++at)
        add(&table[rows[at] * dim], d_hidden[row], dim, -rate * scales[row] * rates[rows[at]]);
    }
  }
  double loss = 0;

 private:
  u64 draw() { return (random = random * 6364136223846793005 + 1) >> 32; }

  void read(In<i64> chosen) {
    rows.clear(), edges.assign(1, 0), scales.clear(), hidden.clear();
    const auto least = u64(double(dropout) * 0x1p32);
    const auto keep = [&](In<i32> some) {
      i64 count = len(rows);
      rows.resize(count + len(some));
      for (const i32 row : some) rows[count] = row, count += draw() >= least;
      rows.resize(count);
    };
    for (const i64 index : chosen)
      scales.push_back(reader.read(texts[index], keep) / (1 - dropout)), edges.push_back(len(rows));
    for (i64 row = 0; row < len(chosen); ++row) {
      for (i64 at = edges[row]; at < edges[row + 1]; ++at) {
        const i64 coming = rows[min(at + AHEAD, len(rows) - 1)];
        prefetch_row(&table[coming * dim], dim), prefetch(&rates[coming]);
        add(hidden[row], &table[rows[at] * dim], dim, scales[row]);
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
  Dictionary::Reader reader{*dictionary};
  vector<i32> rows, words;
  vector<i64> edges;
  vector<float> scales, counts = vector<float>(padded(most)), shifts = counts, terms = counts;
  Matrix hidden{batch, dim}, d_hidden{batch, dim}, staged{padded(most), dim};
  Matrix errors = Matrix::skewed(batch, most);
  Factor candidates{most, dim, false};
};

}  // namespace

Classifier::Classifier(const Dictionary& dictionary, Table table, i64 dim, In<float> vectors,
                       In<float> biases, Output output, In<i32> children)
    : dictionary(dictionary),
      table(std::move(table)),
      dim(dim),
      labels(len(biases)),
      output(output),
      children(children) {
  require(dim > 0 && labels > 0 && len(vectors) == labels * dim && output <= TREE);
  require(len(children) == (output == TREE ? 2 * (labels - 1) : 0));
  for (i64 at = 0; at < len(children); ++at)
    require(0 <= children[at] && children[at] < labels + at / 2);
  outputs = output_layer(vectors, biases, dim);
}

Classifier::Predictor::Predictor(const Classifier& model)
    : model(model),
      memos(std::bit_floor(u64(std::clamp<i64>((1 << 21) / model.dim, 1, 1 << 16)))),
      sums(len(memos), model.dim) {}

void Classifier::Predictor::read(Text text, float* to) {
  const i64 dim = model.dim;
  const auto slot_of = [&](u64 hash) { return i64(hash >> 32) & (len(memos) - 1); };
  float of_words = 0;
  fill(to, dim);
  for (reader.begin(text); reader.next();) {
    for (const auto& word : reader.words)
      prefetch(&memos[slot_of(word.hash)]),
          prefetch_row(sums[slot_of(word.hash)], min(dim, 2 * LINE));
    model.table.add_rows(reader.rows, to);
    for (const auto& word : reader.words) {
      const i64 slot = slot_of(word.hash);
      if (memos[slot].first != word.hash) {
        memos[slot] = {word.hash, reader.rows_of(word, rows)};
        fill(sums[slot], dim), model.table.add_rows(rows, sums[slot]);
      }
      add(to, sums[slot], dim), of_words += memos[slot].second;
    }
  }
  const float scale = reader.scale(of_words);
  for (i64 at = 0; at < dim; at += LANES) store(to + at, load(to + at) * scale);
}

void Classifier::normalise(float* scores, vector<float>& nodes) const {
  if (output == SOFTMAX) {
    Floats peaks = load(scores), sums{};
    for (i64 at = 0; at < labels; at += LANES) peaks = at_least(load(scores + at), peaks);
    const float peak = highest(peaks);
    for (i64 at = 0; at < labels; at += LANES)
      store(scores + at, exp(load(scores + at) - peak)), sums += load(scores + at);
    const float factor = 1 / sum(sums);
    for (i64 at = 0; at < labels; at += LANES) store(scores + at, load(scores + at) * factor);
    return;
  }
  for (i64 at = 0; at < labels; at += LANES) {
    const Floats x = load(scores + at), within = at_least(at_most(x, splat(8)), -8);
    const Floats stepped =
        __builtin_convertvector(__builtin_convertvector((within + 8) * 32, Ints), Floats) / 32 - 8;
    store(scores + at, output != STEPPED ? sigmoid(x)
                       : x == within     ? sigmoid(stepped)
                                         : if_positive(x, splat(1)));
  }
  if (output != TREE) return;
  nodes.assign(2 * labels - 1, 1);
  for (i64 node = labels - 2; node >= 0; --node) {
    nodes[children[2 * node]] = nodes[labels + node] * (1 - scores[node] + 1e-5F);
    nodes[children[2 * node + 1]] = nodes[labels + node] * (scores[node] + 1e-5F);
  }
  std::copy_n(nodes.begin(), labels, scores);
}

std::tuple<vector<i32>, vector<float>> Classifier::Predictor::predict(const Texts& texts, i64 top,
                                                                      i64 label) {
  const i64 labels = model.labels, dim = model.dim;
  require(top >= 0 && top <= labels && label >= 0 && label < labels);
  const i64 together = std::clamp<i64>(texts.size(), 1, labels > 1 << 14 ? 12 : 48);
  const Matrix hidden(together, dim), scores(together, labels);
  vector<i32> best;
  vector<float> chances, nodes;
  vector<std::pair<float, i32>> heap;
  const auto is_likelier = [](const auto& one, const auto& other) {
    return one.first > other.first;
  };
  for (i64 first = 0; first < texts.size(); first += together) {
    const i64 count = min(texts.size() - first, together);
    for (i64 row = 0; row < count; ++row) read(texts[first + row], hidden[row]);
    model.outputs.apply(scores, hidden, count);
    for (i64 row = 0; row < count; ++row) {
      const float* own = scores[row];
      model.normalise(scores[row], nodes), heap.clear();
      float least = -1;
      for (i64 at = 0; at < labels && top; ++at) {
        if (at % LANES == 0 && highest(load(own + at)) < least) at += LANES - 1;
        if (at >= labels || own[at] < least) continue;
        require(own[at] >= 0, "its weights are not finite");
        heap.emplace_back(own[at], at), std::ranges::push_heap(heap, is_likelier);
        if (len(heap) > top) std::ranges::pop_heap(heap, is_likelier), heap.pop_back();
        least = len(heap) == top ? heap[0].first : -1;
      }
      std::ranges::sort_heap(heap, is_likelier);
      for (const auto& [chance, number] : heap) chances.push_back(chance), best.push_back(number);
      if (!top)
        require(own[label] >= 0, "its weights are not finite"), chances.push_back(own[label]);
    }
  }
  return {std::move(best), std::move(chances)};
}

vector<float> Classifier::Predictor::hidden(const Texts& texts) {
  const i64 dim = model.dim;
  vector<float> result(max<i64>(texts.size(), 0) * dim + LINE);
  for (i64 index = 0; index < texts.size(); ++index) read(texts[index], &result[index * dim]);
  result.resize(len(result) - LINE);
  return result;
}

void count_buckets(const Dictionary& dictionary, const Texts& texts, In<i64> chosen,
                   Out<uint32_t> cells) {
  require(len(cells) == dictionary.rows);
  Dictionary::Reader reader(dictionary);
  for (const i64 index : chosen) {
    u64 hash = 0;
    for (const char byte : texts[index]) hash = (hash + u8(byte)) * GOLDEN;
    const uint32_t mark = 1 + (hash >> 32) % 0xFFF;
    reader.read(texts[index], [&](In<i32> buckets) {
      for (const i32 bucket : buckets) prefetch(&cells[bucket]);
      for (const i32 bucket : buckets) {
        const uint32_t cell = cells[bucket], count = (cell >> 12) + ((cell & 0xFFF) != mark);
        cells[bucket] = min(count, 0xFFFFFU) << 12 | mark;
      }
    });
  }
}

double LabelModel::learn(In<i64> chosen, In<i32> noise, float rate, u64 seed) const {
  require(dim > 0 && dim % LINE == 0 && batch > 0 && len(label_edges) == len(texts.edges));
  require(len(rates) == dictionary->rows && len(table) == len(rates) * dim);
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
