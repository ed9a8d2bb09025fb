#include "classifier/classifier.h"

#include <cmath>

namespace NCE_ISA {
namespace {

using Output = Classifier::Output;

// A text is not trusted at all with this fraction of its label's full coverage, or less.
constexpr float NO_TRUST = 1.0F / 3;
// The other labels' total is found by subtraction, so it is not exact below this fraction of the
// highest label's term.
constexpr float MIN_RIVALS = 1e-5F;
constexpr float FASTTEXT_EPSILON = 1e-5F;  // fastText adds it to a probability before a logarithm.
constexpr const char* NOT_FINITE = "its weights are not finite";
constexpr auto IS_HIGHER = [](const auto& one, const auto& other) {
  return one.first > other.first;
};

// The piecewise linear function through these points. It goes on straight beyond the outer ones.
float interpolate(float x, In<float> xs, In<float> ys) {
  i64 right = 1;
  while (right + 1 < len(xs) && xs[right] < x) {
    ++right;
  }
  const float slope = (ys[right] - ys[right - 1]) / (xs[right] - xs[right - 1]);
  return ys[right - 1] + slope * (x - xs[right - 1]);
}

// fastText looks its sigmoid up in a table of 512 steps from -8 to 8.
Floats stepped_sigmoid(Floats x) {
  const Floats within = maximum(minimum(x, 8), -8);
  const Ints step = __builtin_convertvector((within + 8) * 32, Ints);
  const Floats rounded = to_floats(step) / 32 - 8;
  return x == within ? sigmoid(rounded) : if_positive(x, broadcast(1));
}

}  // namespace

Classifier::Classifier(const Dictionary& dictionary, InputTable input_table, i64 dim,
                       i64 embedding_dim, In<float> vectors, In<float> biases, const Output& output)
    : dictionary(dictionary),
      table(std::move(input_table)),
      dim(dim),
      embedding_dim(embedding_dim),
      num_labels(len(biases)),
      output(output) {
  require(dim > 0 && embedding_dim >= 0 && num_labels > 0);
  require(len(vectors) == num_labels * (dim + embedding_dim));
  if (const auto* product = std::get_if<ProductTable>(&table)) {
    require(product->dim == dim && product->num_rows == dictionary.num_rows);
  }
  require(output.kind <= Output::FASTTEXT_TREE);
  const i64 inner_nodes = output.kind == Output::FASTTEXT_TREE ? num_labels - 1 : 0;
  require(len(output.children) == 2 * inner_nodes);
  for (i64 index = 0; index < len(output.children); ++index) {
    require(0 <= output.children[index] && output.children[index] < num_labels + index / 2);
  }
  if (output.kind == Output::SIGMOIDS) {
    require(len(output.knots) >= 2 && len(output.knot_logits) == len(output.knots));
  }
  require(output.full_coverage.empty() || len(output.full_coverage) == num_labels);
  require(len(output.counts_symbols) == len(output.full_coverage));
  label_layer = build_softmax_layer(vectors, biases, dim + embedding_dim);
}

// Writes the text's vector to `hidden`, and returns how much of the text the model knows.
Coverage Predictor::embed(Text text, float* hidden) {
  WordCache::Totals totals;
  fill(hidden, model.dim);
  reader.begin(text);
  while (reader.next_batch()) {
    word_cache.prefetch_words(reader.words);
    std::visit(
        [&](const auto& table) {
          table.prefetch_weighted_rows(reader.rows);
          word_cache.add_words(reader.words, hidden, totals);
          table.add_loaded_rows(reader.rows, hidden);
        },
        model.table);
  }
  rescale(hidden, model.dim, reader.scale(totals.num_features));
  return totals.coverage;
}

// Applies fastText's sigmoid, with its roundings, to the scores of its labels or its tree's nodes.
void Predictor::apply_fasttext_sigmoids(float* scores) const {
  const i64 num_labels = model.num_labels;
  const bool is_tree = model.output.kind == Output::FASTTEXT_TREE;
  for (i64 i = 0; i < num_labels; i += LANES) {
    store(scores + i, is_tree ? sigmoid(load(scores + i)) : stepped_sigmoid(load(scores + i)));
  }
}

// Fills `best` as `find_best` does, given the probability of turning right at each inner node of
// fastText's tree. A branch is left out if it is less likely than all the labels found so far.
void Predictor::search_tree(const float* turns, i64 top) {
  const i64 num_labels = model.num_labels;
  const In<i32> children = model.output.children;
  best.clear();
  unvisited.assign(1, {1.0F, i32(2 * num_labels - 2)});
  while (!unvisited.empty()) {
    auto [reached, node] = unvisited.back();
    unvisited.pop_back();
    const float lowest_kept = len(best) == top ? best[0].first : -1;
    while (node >= num_labels && reached >= lowest_kept) {
      const i64 inner = node - num_labels;
      const bool is_right_likelier = turns[inner] > 0.5F;
      const float likelier = max(turns[inner], 1 - turns[inner]);
      const float other = min(turns[inner], 1 - turns[inner]);
      unvisited.emplace_back(reached * (other + FASTTEXT_EPSILON),
                             children[2 * inner + i64{!is_right_likelier}]);
      reached *= likelier + FASTTEXT_EPSILON;
      node = children[2 * inner + i64{is_right_likelier}];
    }
    require(!std::isnan(reached), NOT_FINITE);
    if (reached >= lowest_kept) {
      offer(reached, node, top);
    }
  }
  std::ranges::sort_heap(best, IS_HIGHER);
}

// Replaces those probabilities of turning by the labels' probabilities. Going down from the root,
// each inner node divides its probability between its two children.
void Predictor::descend_any_tree(float* scores) {
  if (model.output.kind != Output::FASTTEXT_TREE) {
    return;
  }
  const i64 num_labels = model.num_labels;
  const In<i32> children = model.output.children;
  tree_nodes.assign(2 * num_labels - 1, 1);
  for (i64 node = num_labels - 2; node >= 0; --node) {
    const float reached = tree_nodes[num_labels + node];
    tree_nodes[children[2 * node]] = reached * (1 - scores[node] + FASTTEXT_EPSILON);
    tree_nodes[children[2 * node + 1]] = reached * (scores[node] + FASTTEXT_EPSILON);
  }
  std::copy_n(tree_nodes.begin(), num_labels, scores);
}

// The padding after the scores must hold NEGLIGIBLE_SCORE.
Predictor::TextSummary Predictor::summarise(const float* scores, const Coverage& coverage) const {
  const i64 num_labels = model.num_labels;
  TextSummary summary;
  summary.peak = max_score(scores, num_labels);
  summary.total = sum_exp(scores, num_labels, summary.peak);
  require(std::isfinite(summary.total), NOT_FINITE);

  const Output& output = model.output;
  if (!output.full_coverage.empty()) {
    const i64 label = std::find(scores, scores + num_labels - 1, summary.peak) - scores;
    const float known = output.counts_symbols[label] != 0 ? coverage.by_all_words()
                                                          : coverage.by_words_with_letters();
    const float fraction = known / output.full_coverage[label];
    summary.trust = std::clamp((fraction - NO_TRUST) / (1 - NO_TRUST), 0.0F, 1.0F);
  }
  return summary;
}

// Returns a label's probability. The less a text is trusted, the nearer that is to uniform.
float Predictor::probability(float score, const TextSummary& summary) const {
  const Output& output = model.output;
  float result = score;  // fastText's sigmoids and tree have made it a probability already.
  if (output.kind == Output::SOFTMAX) {
    result = std::exp(score - summary.peak) / summary.total;
  } else if (output.kind == Output::SIGMOIDS) {
    const float rivals = max(summary.total - std::exp(score - summary.peak), MIN_RIVALS);
    const float margin = score - output.competition * (summary.peak + std::log(rivals));
    result = 1 / (1 + std::exp(-interpolate(margin, output.knots, output.knot_logits)));
  }
  result = summary.trust * result + (1 - summary.trust) / float(max<i64>(model.num_labels, 2));
  require(result >= 0, NOT_FINITE);
  return result;
}

// Calls `visit(scores, summary)` for each text in turn.
template <class Visit>
void Predictor::for_each_text(const Texts& texts, In<float> embeddings, Visit visit) {
  const i64 embedding_dim = model.embedding_dim;
  require(len(embeddings) == texts.size() * embedding_dim);
  // With very many labels the batch is smaller, to bound the memory that its scores take.
  const i64 max_batch = model.num_labels > (1 << 14) ? 12 : 48;
  const i64 batch_size = std::clamp<i64>(texts.size(), 1, max_batch);
  const Matrix hidden(batch_size, model.dim + embedding_dim);
  const Matrix scores(batch_size, model.num_labels);
  vector<Coverage> coverages(batch_size);
  for (i64 first = 0; first < texts.size(); first += batch_size) {
    const i64 count = min(texts.size() - first, batch_size);
    for (i64 row = 0; row < count; ++row) {
      coverages[row] = embed(texts[first + row], hidden[row]);
      std::ranges::copy(embeddings.subspan((first + row) * embedding_dim, embedding_dim),
                        hidden[row] + model.dim);
    }
    model.label_layer.apply(scores, hidden, count);
    for (i64 row = 0; row < count; ++row) {
      if (model.output.kind == Output::SOFTMAX || model.output.kind == Output::SIGMOIDS) {
        visit(scores[row], summarise(scores[row], coverages[row]));
      } else {
        apply_fasttext_sigmoids(scores[row]);
        visit(scores[row], TextSummary{});
      }
    }
  }
}

// Adds a label to the heap `best`, and then removes the lowest if it has more than `top`.
void Predictor::offer(float score, i64 label, i64 top) {
  best.emplace_back(score, label);
  std::ranges::push_heap(best, IS_HIGHER);
  if (len(best) > top) {
    std::ranges::pop_heap(best, IS_HIGHER);
    best.pop_back();
  }
}

// Fills `best` with the `top` highest scores, from the highest down. Until the end it is a heap
// with the lowest of them on top, and a whole vector of scores is skipped if none of them reaches
// that.
void Predictor::find_best(const float* scores, i64 top) {
  float lowest_kept = -INFINITY;
  best.clear();
  for (i64 first = 0; first < model.num_labels; first += LANES) {
    if (reduce_max(load(scores + first)) < lowest_kept) {
      continue;
    }
    for (i64 label = first; label < min(first + LANES, model.num_labels); ++label) {
      if (scores[label] < lowest_kept) {
        continue;
      }
      require(!std::isnan(scores[label]), NOT_FINITE);
      offer(scores[label], label, top);
      if (len(best) == top) {
        lowest_kept = best[0].first;
      }
    }
  }
  std::ranges::sort_heap(best, IS_HIGHER);
}

std::tuple<vector<i32>, vector<float>> Predictor::predict(const Texts& texts, In<float> embeddings,
                                                          i64 top) {
  require(top > 0 && top <= model.num_labels);
  vector<i32> labels;
  vector<float> result;
  for_each_text(texts, embeddings, [&](const float* scores, const TextSummary& summary) {
    if (model.output.kind == Output::FASTTEXT_TREE) {
      search_tree(scores, top);
    } else {
      find_best(scores, top);
    }
    for (const auto& [score, label] : best) {
      labels.push_back(label);
      result.push_back(probability(score, summary));
    }
  });
  return {std::move(labels), std::move(result)};
}

vector<float> Predictor::probabilities(const Texts& texts, In<float> embeddings, i64 label) {
  require(label >= 0 && label < model.num_labels);
  vector<float> result;
  for_each_text(texts, embeddings, [&](float* scores, const TextSummary& summary) {
    descend_any_tree(scores);
    result.push_back(probability(scores[label], summary));
  });
  return result;
}

std::tuple<vector<float>, vector<float>> Predictor::scores(const Texts& texts,
                                                           In<float> embeddings) {
  vector<float> result;
  vector<float> trusts;
  for_each_text(texts, embeddings, [&](float* scores, const TextSummary& summary) {
    descend_any_tree(scores);
    result.insert(result.end(), scores, scores + model.num_labels);
    trusts.push_back(summary.trust);
  });
  return {std::move(result), std::move(trusts)};
}

}  // namespace NCE_ISA
