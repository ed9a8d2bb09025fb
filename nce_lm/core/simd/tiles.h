// The loops of a matrix product, which fp32, bf16 and int8 share. Only those three files use it.
//
// The result is cut into *tiles* of a few rows by a few vectors, whose sums stay in registers while
// the loop runs along the depth. The operands are made of 32-bit *cells*, which are typed as
// floats. A cell holds one fp32 number, or two bf16 or four int8 numbers that are neighbours along
// the depth. An `Arithmetic`, such as `Fp32` below, says what the cells mean.
#pragma once

#include <array>

#include "simd/matmul.h"

namespace NCE_ISA {

constexpr i64 MAX_TILE_ROWS = 6;
constexpr i64 MAX_TILE_VECTORS = 8;
// A larger product is computed in blocks of this size, whose operands stay in the caches.
constexpr i64 BLOCK_DEPTH = 256;
constexpr i64 BLOCK_ROWS = 192;

// out = addend + left · right
struct Product {
  View out;
  View addend;
  View left;
  View right;
  i64 depth;  // in cells
  i64 width;
};

struct Fp32 {
  // Returns the first value of the vector of sums at that row and column of the result.
  static Floats initial_sums(const Product& product, i64 row, i64 column) {
    return product.addend.data != nullptr ? load(product.addend[row] + column) : Floats{};
  }
  // Adds the products of one cell of the left operand with a vector of cells of the right.
  static Floats multiply_add(Floats sums, const float* left, const float* right) {
    return sums + *left * load(right);
  }
  // Turns the finished sums into the result.
  static Floats finish(const Product& /*product*/, Floats sums, i64 /*row*/, i64 /*column*/) {
    return sums;
  }
};

// Computes the tile of ROWS by VECTORS whose corner is at `first_row` and `first_column`: it starts
// the sums, adds the products along the depth, and stores the results. One loop over the whole tile
// takes the place of two nested ones, so that the compiler unrolls it in full.
template <class Arithmetic, i64 ROWS, i64 VECTORS>
[[gnu::noinline]] void compute_tile(const Product& product, i64 first_row, i64 first_column) {
  Floats sums[ROWS][VECTORS];
#pragma GCC unroll 32
  for (i64 i = 0; i < ROWS * VECTORS; ++i) {
    const i64 row = i / VECTORS;
    const i64 vec = i % VECTORS;
    sums[row][vec] = Arithmetic::initial_sums(product, first_row + row, first_column + vec * LANES);
  }

  const float* left = product.left[first_row];
  const float* right = product.right.data + first_column;
  const i64 left_row_stride = product.left.row_stride;
  const i64 left_column_stride = product.left.column_stride;
  const i64 right_row_stride = product.right.row_stride;
  const i64 depth = product.depth;
  for (i64 k = 0; k < depth; ++k) {
#pragma GCC unroll 32
    for (i64 i = 0; i < ROWS * VECTORS; ++i) {
      const i64 row = i / VECTORS;
      const i64 vec = i % VECTORS;
      sums[row][vec] = Arithmetic::multiply_add(
          sums[row][vec], left + k * left_column_stride + row * left_row_stride,
          right + k * right_row_stride + vec * LANES);
    }
  }

  const Product local = product;  // The compiler knows that no store below can change a copy.
#pragma GCC unroll 32
  for (i64 i = 0; i < ROWS * VECTORS; ++i) {
    const i64 row = first_row + i / VECTORS;
    const i64 column = first_column + i % VECTORS * LANES;
    store(local.out[row] + column,
          Arithmetic::finish(local, sums[i / VECTORS][i % VECTORS], row, column));
  }
}

// Returns the width of the widest tile whose sums fit in three quarters of the registers.
constexpr i64 max_tile_vectors(i64 tile_rows) {
  const auto fitting = static_cast<u64>(3 * NUM_REGISTERS / 4 / tile_rows);
  return min<i64>(std::bit_floor(fitting), MAX_TILE_VECTORS);
}

// Computes the rows from `first_row` to `end_row`, which are a multiple of ROWS, from `column` on.
// It uses tiles of VECTORS while they fit, and then tiles of half that width, and so on.
template <class Arithmetic, i64 ROWS, i64 VECTORS = max_tile_vectors(ROWS)>
void compute_rows(const Product& product, i64 first_row, i64 end_row, i64 column = 0) {
  for (; product.width - column > (VECTORS - 1) * LANES; column += VECTORS * LANES) {
    for (i64 row = first_row; row < end_row; row += ROWS) {
      compute_tile<Arithmetic, ROWS, VECTORS>(product, row, column);
    }
  }
  if constexpr (VECTORS > 1) {
    if (column < product.width) {
      compute_rows<Arithmetic, ROWS, VECTORS / 2>(product, first_row, end_row, column);
    }
  }
}

// Computes a whole product. A tile of one or two rows leaves the processor idle, so the rows are
// split so as to leave at least three for the last tile: 7 is 4 + 3, and not 6 + 1.
template <class Arithmetic> void compute_product(const Product& product, i64 num_rows) {
  constexpr i64 MIN_LAST_ROWS = 3;
  i64 row = 0;
  while (row < num_rows) {
    const i64 remaining = num_rows - row;
    // The rows that this pass computes. With tiles of full height, it takes up to BLOCK_ROWS.
    i64 count = remaining == 7 || remaining == 8 ? 4 : min(remaining, MAX_TILE_ROWS);
    switch (count) {
      case 1:
        compute_rows<Arithmetic, 1>(product, row, row + 1);
        break;
      case 2:
        compute_rows<Arithmetic, 2>(product, row, row + 2);
        break;
      case 3:
        compute_rows<Arithmetic, 3>(product, row, row + 3);
        break;
      case 4:
        compute_rows<Arithmetic, 4>(product, row, row + 4);
        break;
      case 5:
        compute_rows<Arithmetic, 5>(product, row, row + 5);
        break;
      default: {
        const i64 num_tiles = max<i64>((remaining - MIN_LAST_ROWS) / MAX_TILE_ROWS, 1);
        count = min(num_tiles * MAX_TILE_ROWS, BLOCK_ROWS);
        compute_rows<Arithmetic, MAX_TILE_ROWS>(product, row, row + count);
      }
    }
    row += count;
  }
}

// Copies a cell's bits to every lane.
inline Uints broadcast_cell(float cell) { return Uints{} + std::bit_cast<u32>(cell); }

enum Operand : u8 { LEFT_OPERAND, RIGHT_OPERAND };

// Returns this thread's workspace for the cells of one operand, until the next call for that one.
inline View cell_workspace(Operand operand, i64 num_rows, i64 num_columns) {
  thread_local std::array<AlignedFloats, 2> buffers;
  AlignedFloats& buffer = buffers[operand];
  const i64 stride = odd_stride(num_columns);
  if (len(buffer) < num_rows * stride) {
    buffer = AlignedFloats(num_rows * stride);
  }
  return {buffer.data(), stride};
}

}  // namespace NCE_ISA
