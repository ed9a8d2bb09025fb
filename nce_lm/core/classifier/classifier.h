// Predicts labels. A text's vector is a weighted sum of its features' rows, and a label's score is
// the product of that with the label's vector, plus its bias.
#pragma once

#include "classifier/word_cache.h"
#include "simd/matmul.h"

namespace NCE_ISA {

// A trained model, ours or fastText's. It is only read, so threads share it.
struct Classifier {
  // How scores become probabilities. `docs/mathematics.md` has the formulas of the first two kinds.
  struct Output {
    enum Kind : u8 { SOFTMAX, SIGMOIDS, FASTTEXT_SIGMOIDS, FASTTEXT_TREE };
    Kind kind;
    // For a tree: the two children of each inner node. The leaves are numbered first.
    In<i32> children;
    // For sigmoids: how far the other labels' scores count against a label, from 0 to 1; and a
    // piecewise linear map to its logit, which takes the rising `knots` to the `knot_logits`.
    float competition;
    In<float> knots;
    In<float> knot_logits;
    // A text's *trust*, from 0 to 1, rises with its `Coverage`, and a text with less trust gets
    // probabilities that are nearer to uniform. These two have, for each label, the coverage that
    // earns full trust when that label scores highest, and whether words without letters count
    // towards it. If they are empty, every text is trusted.
    In<float> full_coverage;
    In<u8> counts_symbols;
  };

  // `vectors` is [labels, dim + embedding_dim]. Their later columns are for each text's embedding,
  // which the caller computes. Most models use none, and have an `embedding_dim` of 0.
  Classifier(const Dictionary& dictionary, InputTable table, i64 dim, i64 embedding_dim,
             In<float> vectors, In<float> biases, const Output& output);

  const Dictionary& dictionary;
  InputTable table;
  i64 dim;
  i64 embedding_dim;
  i64 num_labels;
  LinearLayer label_layer;
  Output output;
};

// Runs a classifier in one thread. In each call, `embeddings` is [texts, embedding_dim].
class Predictor {
 public:
  explicit Predictor(const Classifier& model) : model(model) {}

  // Returns the likeliest labels of each text and their probabilities, both as [texts, top].
  std::tuple<vector<i32>, vector<float>> predict(const Texts& texts, In<float> embeddings, i64 top);
  // Returns the probability of one label for each text.
  vector<float> probabilities(const Texts& texts, In<float> embeddings, i64 label);
  // Returns the scores as [texts, labels], and how far each text is trusted, from 0 to 1.
  std::tuple<vector<float>, vector<float>> scores(const Texts& texts, In<float> embeddings);

 private:
  // What a probability depends on, beside the label's own score.
  struct TextSummary {
    float peak = 0;   // the highest score
    float total = 0;  // the sum of exp(score - peak) over the labels
    float trust = 1;
  };

  template <class Visit> void for_each_text(const Texts& texts, In<float> embeddings, Visit visit);
  Coverage embed(Text text, float* hidden);
  void apply_fasttext_sigmoids(float* scores) const;
  void search_tree(const float* turns, i64 top);
  void descend_any_tree(float* scores);
  TextSummary summarise(const float* scores, const Coverage& coverage) const;
  float probability(float score, const TextSummary& summary) const;
  void offer(float score, i64 label, i64 top);
  void find_best(const float* scores, i64 top);

  const Classifier& model;
  FeatureReader reader{model.dictionary};
  WordCache word_cache{model.dictionary, model.table, model.dim};
  vector<float> tree_nodes;
  vector<std::pair<float, i32>> unvisited;  // a tree's nodes, each after its probability
  vector<std::pair<float, i32>> best;       // scores with their labels
};

}  // namespace NCE_ISA
