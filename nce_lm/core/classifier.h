// A text's label: the sum of its features' rows, against each label's vector.
#pragma once

#include "dictionary.h"
#include "nce.h"
#include "network.h"

namespace NCE_ISA {

struct Texts {
  In<u8> bytes;
  In<i64> edges;  // one more than there are texts
  i64 size() const { return len(edges) - 1; }
  Text operator[](i64 index) const {
    require(index >= 0 && index < size() && 0 <= edges[index] && edges[index] <= edges[index + 1] &&
            edges[index + 1] <= len(bytes));
    return text_of(bytes).substr(edges[index], edges[index + 1] - edges[index]);
  }
};

// It is only read, so threads share it.
class Classifier {
 public:
  // How scores become probabilities. The last two are fastText's, with its roundings.
  enum Output : u8 { SOFTMAX, SIGMOIDS, STEPPED, TREE };
  // `children` has two for each inner node of a tree, whose leaves come first.
  Classifier(const Dictionary& dictionary, Table table, i64 dim, In<float> vectors,
             In<float> biases, Output output, In<i32> children);

  // One thread's room. It remembers the sums of the latest words' rows, which changes no result.
  class Predictor {
   public:
    explicit Predictor(const Classifier& model);
    // [texts, top] labels and probabilities, from the likeliest; or, for a `top` of 0, that
    // label's.
    std::tuple<vector<i32>, vector<float>> predict(const Texts& texts, i64 top, i64 label);
    vector<float> hidden(const Texts& texts);  // [texts, dim]

   private:
    void read(Text text, float* to);
    const Classifier& model;
    Dictionary::Reader reader{model.dictionary};
    vector<std::pair<u64, float>> memos;  // a word's hash, and how many features it counts as
    Matrix sums;
    vector<i32> rows;
  };

 private:
  void normalise(float* scores, vector<float>& nodes) const;
  const Dictionary& dictionary;
  Table table;
  i64 dim, labels;
  Weights outputs;
  Output output;
  In<i32> children;
};

// Adds to each cell the texts that have its bucket, in the upper 20 bits. The others tell the last
// such text, so that copies of one count once.
void count_buckets(const Dictionary& dictionary, const Texts& texts, In<i64> chosen,
                   Out<uint32_t> cells);

// The weights, which all threads change without locks.
struct LabelModel {
  const Dictionary* dictionary;
  Texts texts;
  In<i32> labels;
  In<i64> label_edges;
  i64 dim, batch;
  Objective objective;
  bool are_exclusive;  // or else the objective is BINARY
  float dropout, output_rate;
  Out<float> table, vectors, biases, squares;
  In<float> rates, log_q;

  // Each batch has an equal part of the noise or, with none, meets every label. Returns the loss.
  double learn(In<i64> chosen, In<i32> noise, float rate, u64 seed) const;
};

}  // namespace NCE_ISA
