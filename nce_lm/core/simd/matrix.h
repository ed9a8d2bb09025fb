// Matrices of floats, and views of them.
#pragma once

#include "simd/floats.h"

namespace NCE_ISA {

// A matrix whose memory belongs to something else. It does not know its own size.
struct View {
  float* data = nullptr;
  i64 row_stride = 0;
  i64 column_stride = 1;  // Only the left operand of a matrix product may have another stride.

  float* operator[](i64 row) const { return data + row * row_stride; }

  // Returns the submatrix whose first element is at that row and column.
  View from(i64 row, i64 column = 0) const {
    return {(*this)[row] + column * column_stride, row_stride, column_stride};
  }
  View transposed() const { return {data, column_stride, row_stride}; }
  // Returns a view in which every row is this one's first, as for adding a bias.
  View first_row_repeated() const { return {data, 0}; }
};

// Returns a row stride of an odd number of cache lines. With a stride that is a power of two, the
// elements of a column would all compete for a few of the cache's sets.
constexpr i64 odd_stride(i64 num_columns) { return padded(num_columns) | CACHE_LINE_FLOATS; }

// A matrix that owns its memory. It starts as zeros, and its rows are padded to whole cache lines.
class Matrix : public View {
 public:
  Matrix() = default;
  Matrix(i64 num_rows, i64 num_columns) : storage(num_rows * padded(num_columns)) {
    data = storage.data();
    row_stride = padded(num_columns);
  }
  Matrix(const Matrix&) = delete;
  Matrix(Matrix&&) = default;
  Matrix& operator=(const Matrix&) = delete;
  Matrix& operator=(Matrix&&) = default;
  ~Matrix() = default;

  // For a matrix that is also read down its columns.
  static Matrix with_odd_stride(i64 num_rows, i64 num_columns) {
    return {num_rows, odd_stride(num_columns)};
  }

  void clear() { fill(data, len(storage)); }

 private:
  AlignedFloats storage;
};

}  // namespace NCE_ISA
