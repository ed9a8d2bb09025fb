// The loops of a matrix product, for any arithmetic.
#pragma once

#include "matmul.h"

namespace NCE_ISA {

constexpr i64 TALLEST = 6;
constexpr i64 BLOCK_DEPTH = 256, BLOCK_HEIGHT = 192;  // of a block that stays in the caches

struct Product {
  View out, start, left, right;
  i64 depth, width;
};

// Each arithmetic says how a vector of sums begins, takes in a cell of each side, and ends.
struct Fp32 {
  static Floats begin(const Product& p, i64 row, i64 column) {
    return p.start.data ? load(p.start[row] + column) : Floats{};
  }
  static Floats add(Floats sums, float left, Floats right) { return sums + left * right; }
  static Floats end(const Product& /*p*/, Floats sums, i64 /*row*/, i64 /*column*/) { return sums; }
};

// So many rows and vectors, whose sums stay in registers.
template <class Arithmetic, i64 HEIGHT, i64 VECTORS>
[[gnu::noinline]] void tile(const Product& p, i64 top, i64 column) {
  Floats sums[HEIGHT][VECTORS];
#pragma GCC unroll 32
  for (i64 at = 0; at < HEIGHT * VECTORS; ++at) {
    const i64 row = at / VECTORS, part = at % VECTORS;
    sums[row][part] = Arithmetic::begin(p, top + row, column + part * LANES);
  }
  const float *left = p.left[top], *right = p.right.data + column;
  const i64 down = p.left.stride, step = p.left.step, stride = p.right.stride;
  for (i64 k = 0, depth = p.depth; k < depth; ++k) {
#pragma GCC unroll 32
    for (i64 at = 0; at < HEIGHT * VECTORS; ++at) {
      const i64 row = at / VECTORS, part = at % VECTORS;
      sums[row][part] = Arithmetic::add(sums[row][part], left[k * step + row * down],
                                        load(right + k * stride + part * LANES));
    }
  }
  const Product own = p;  // which no store can change
#pragma GCC unroll 32
  for (i64 at = 0; at < HEIGHT * VECTORS; ++at) {
    const i64 row = top + at / VECTORS, first = column + at % VECTORS * LANES;
    store(own.out[row] + first, Arithmetic::end(own, sums[at / VECTORS][at % VECTORS], row, first));
  }
}

constexpr i64 widest(i64 height) {
  return min<i64>(std::bit_floor(static_cast<u64>(3 * REGISTERS / 4 / height)), 8);
}

// Those rows, from that column on, in the widest tiles that fit.
template <class Arithmetic, i64 HEIGHT, i64 VECTORS = widest(HEIGHT)>
void strip(const Product& p, i64 top, i64 bottom, i64 column = 0) {
  for (; p.width - column > (VECTORS - 1) * LANES; column += VECTORS * LANES) {
    for (i64 row = top; row < bottom; row += HEIGHT)
      tile<Arithmetic, HEIGHT, VECTORS>(p, row, column);
  }
  if constexpr (VECTORS > 1) {
    if (column < p.width) strip<Arithmetic, HEIGHT, VECTORS / 2>(p, top, bottom, column);
  }
}

template <class Arithmetic> void multiply(const Product& p, i64 rows) {
  for (i64 top = 0, height = 0; top < rows; top += height) {
    const i64 rest = rows - top;
    height = rest == 7 || rest == 8 ? 4 : min(rest, TALLEST);  // a row or two would idle
    switch (height) {
      case 1: strip<Arithmetic, 1>(p, top, top + 1); break;
      case 2: strip<Arithmetic, 2>(p, top, top + 2); break;
      case 3: strip<Arithmetic, 3>(p, top, top + 3); break;
      case 4: strip<Arithmetic, 4>(p, top, top + 4); break;
      case 5: strip<Arithmetic, 5>(p, top, top + 5); break;
      default:
        height = min(max((rest - 3) / TALLEST, i64{1}) * TALLEST, BLOCK_HEIGHT);
        strip<Arithmetic, TALLEST>(p, top, top + height);
    }
  }
}

}  // namespace NCE_ISA
