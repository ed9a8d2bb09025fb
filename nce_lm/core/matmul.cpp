#include "matmul.h"

namespace NCE_ISA {
namespace {

constexpr i64 TALLEST = 6;
constexpr i64 BLOCK_DEPTH = 256, BLOCK_HEIGHT = 192;  // of a block that stays in the caches

struct Product {
  View out, start, left, right;
  i64 depth, width;
};

// So many rows and vectors, whose sums stay in registers.
template <i64 HEIGHT, i64 VECTORS> inline void tile(const Product& p, i64 top, i64 column) {
  Floats sums[HEIGHT][VECTORS];
#pragma GCC unroll 32
  for (i64 at = 0; at < HEIGHT * VECTORS; ++at) {
    const i64 row = at / VECTORS, part = at % VECTORS;
    sums[row][part] = p.start.data ? load(p.start[top + row] + column + part * LANES) : Floats{};
  }
  const float *left = p.left[top], *right = p.right.data + column;
  const i64 down = p.left.stride, step = p.left.step, stride = p.right.stride;
#pragma GCC unroll 2
  for (i64 k = 0, depth = p.depth; k < depth; ++k) {
#pragma GCC unroll 32
    for (i64 at = 0; at < HEIGHT * VECTORS; ++at) {
      const i64 row = at / VECTORS, part = at % VECTORS;
      sums[row][part] += left[k * step + row * down] * load(right + k * stride + part * LANES);
    }
  }
#pragma GCC unroll 32
  for (i64 at = 0; at < HEIGHT * VECTORS; ++at) {
    store(p.out[top + at / VECTORS] + column + at % VECTORS * LANES,
          sums[at / VECTORS][at % VECTORS]);
  }
}

constexpr i64 widest(i64 height) {
  return min<i64>(std::bit_floor(static_cast<u64>(3 * REGISTERS / 4 / height)), 8);
}

// Those rows, from that column on, in the widest tiles that fit.
template <i64 HEIGHT, i64 VECTORS = widest(HEIGHT)>
void strip(const Product& p, i64 top, i64 bottom, i64 column = 0) {
  for (; p.width - column > (VECTORS - 1) * LANES; column += VECTORS * LANES) {
    for (i64 row = top; row < bottom; row += HEIGHT) tile<HEIGHT, VECTORS>(p, row, column);
  }
  if constexpr (VECTORS > 1) {
    if (column < p.width) strip<HEIGHT, VECTORS / 2>(p, top, bottom, column);
  }
}

}  // namespace

void matmul(View out, View start, View left, View right, i64 rows, i64 depth, i64 width) {
  for (i64 done = 0; done < depth; done += BLOCK_DEPTH) {
    const Product p{out,
                    done ? out : start,
                    left.from(0, done),
                    right.from(done),
                    min(depth - done, BLOCK_DEPTH),
                    width};
    for (i64 top = 0, height = 0; top < rows; top += height) {
      const i64 rest = rows - top;
      height = rest == 7 || rest == 8 ? 4 : min(rest, TALLEST);  // a row or two would idle
      switch (height) {
        case 1: strip<1>(p, top, top + 1); break;
        case 2: strip<2>(p, top, top + 2); break;
        case 3: strip<3>(p, top, top + 3); break;
        case 4: strip<4>(p, top, top + 4); break;
        case 5: strip<5>(p, top, top + 5); break;
        default:
          height = min(max((rest - 3) / TALLEST, i64{1}) * TALLEST, BLOCK_HEIGHT);
          strip<TALLEST>(p, top, top + height);
      }
    }
  }
}

void transpose(View out, View in, i64 rows, i64 columns) {
  using Four = float __attribute__((vector_size(16)));
  for (i64 row = 0; row < rows; row += 4) {
    for (i64 column = 0; column < columns; column += 4) {
      Four x[4];
      for (i64 n = 0; n < 4; ++n) std::memcpy(&x[n], in[row + n] + column, sizeof(Four));
      for (i64 round = 0; round < 2; ++round) {
        const Four y[4]{__builtin_shufflevector(x[0], x[2], 0, 4, 1, 5),
                        __builtin_shufflevector(x[0], x[2], 2, 6, 3, 7),
                        __builtin_shufflevector(x[1], x[3], 0, 4, 1, 5),
                        __builtin_shufflevector(x[1], x[3], 2, 6, 3, 7)};
        for (i64 n = 0; n < 4; ++n) x[n] = y[n];
      }
      for (i64 n = 0; n < 4; ++n) std::memcpy(out[column + n] + row, &x[n], sizeof(Four));
    }
  }
}

}  // namespace NCE_ISA
