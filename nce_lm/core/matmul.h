// Matrices of floats, and their product.
#pragma once

#include "simd.h"

namespace NCE_ISA {

// Somebody else's numbers. With a stride of 0, one row stands for all.
struct View {
  float* data = nullptr;
  i64 stride = 0;
  i64 step = 1;  // between columns. Only the left side of a product may have another

  float* operator[](i64 row) const { return data + row * stride; }
  View from(i64 row, i64 column = 0) const { return {(*this)[row] + column * step, stride, step}; }
  View transposed() const { return {data, step, stride}; }
  View repeated() const { return {data, 0}; }
};

// Zeros at first. Its rows are padded to whole cache lines.
class Matrix : public View {
 public:
  Matrix() = default;
  Matrix(i64 rows, i64 columns) : Matrix(rows, columns, padded(columns)) {}
  Matrix(const Matrix&) = delete;
  Matrix(Matrix&&) = default;
  Matrix& operator=(const Matrix&) = delete;
  Matrix& operator=(Matrix&&) = default;
  ~Matrix() = default;

  // With an odd number of lines in a row, so that a column does not crowd a few of a cache's sets.
  static Matrix skewed(i64 rows, i64 columns) { return {rows, columns, padded(columns) | LINE}; }
  void clear() { fill(data, len(numbers)); }

 private:
  Matrix(i64 rows, i64 /*columns*/, i64 row_size) : numbers(rows * row_size) {
    data = numbers.data(), stride = row_size;
  }
  Buffer numbers;
};

// out = start + left · right, for [rows, depth] by [depth, width]. A start with no data is zero.
// The width is rounded up to whole vectors. A row's result does not depend on the other rows.
void matmul(View out, View start, View left, View right, i64 rows, i64 depth, i64 width);

// The same with both sides rounded to bf16, where that saves time. Their rows must be padded.
void matmul_in_bf16(View out, View start, View left, View right, i64 rows, i64 depth, i64 width);
bool has_fast_bf16();  // without which that may not be called

// Of so many rows and columns, both rounded up to fours.
void transpose(View out, View in, i64 rows, i64 columns);

// The right side of many products, as it is and transposed. In bf16 it is rounded only once.
class Factor {
 public:
  Factor() = default;
  Factor(i64 rows, i64 columns, bool in_bf16);
  // Its rows from `first` on. Both that and the rows that `from` has are a multiple of four.
  void set(View from, i64 first, i64 count);
  // out = start + left · a part of it, which begins at that column; or · that part's transpose
  void times(View out, View start, View left, i64 count, i64 rows, i64 width, i64 column = 0) const;
  void transposed_times(View out, View start, View left, i64 count, i64 rows, i64 width,
                        i64 column = 0) const;

  Matrix plain, transposed;

 private:
  i64 columns = 0;
  bool in_bf16 = false;
};

// A constant right side, in panels of columns that lie together in memory.
class Weights {
 public:
  Weights() = default;
  Weights(i64 depth, i64 width)
      : depth(depth),
        width(width),
        panels(depth * (padded(width, PANEL) / PANEL), PANEL),
        biases(1, width) {}

  float& at(i64 row, i64 column) { return panels[column / PANEL * depth + row][column % PANEL]; }
  float& bias(i64 column) { return biases[0][column]; }

  void quantise();  // readies it for int8, where that saves time

  // For int8, the left's rows must be padded with zeros.
  void apply(View out, View left, i64 rows, bool in_int8 = false) const {
    add_to(out, biases.repeated(), left, rows, in_int8);
  }
  void add_to(View out, View start, View left, i64 rows, bool in_int8 = false) const {
    if (in_int8 && codes.data) return add_in_int8(out, start, left, rows);
    for (i64 at = 0; at < width; at += PANEL) {
      matmul(out.from(0, at), start.from(0, at), left, panels.from(at / PANEL * depth), rows, depth,
             min(PANEL, width - at));
    }
  }

 private:
  static constexpr i64 PANEL = 64;
  void add_in_int8(View out, View start, View left, i64 rows) const;
  i64 depth = 0, width = 0;
  Matrix panels, biases, codes;
};

// Of [outputs, inputs] weights. The second gives its padding scores that no softmax notices.
Weights linear(In<float> weight, In<float> bias, i64 inputs, i64 outputs, float scale = 1);
Weights output_layer(In<float> vectors, In<float> offsets, i64 dim);

}  // namespace NCE_ISA
