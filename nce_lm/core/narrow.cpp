// The products of `matmul.h` in bf16 and in int8. The instructions are in assembly, so that one
// build serves processors with and without them.
#include <array>
#include <cmath>
#if NCE_LANES == 16
#include <cpuid.h>
#endif

#include "tiles.h"

namespace NCE_ISA {

constexpr i64 LEAST_BF16 = 32;  // on each side of a product. Less would save nothing

#if NCE_LANES > 4 || defined(__ARM_FEATURE_DOTPROD)
namespace {

constexpr float ROUNDING = 0x1.8p23F;  // adding it leaves the nearest whole number's bits lowest
constexpr i32 MIDDLE = LANES > 4 ? 128 : 0;  // x86 wants one side's bytes unsigned

#if NCE_LANES == 16
// EAX, EBX, ECX and EDX. Not every compiler's runtime has what `__builtin_cpu_supports` needs.
std::array<uint32_t, 4> cpuid(uint32_t leaf, uint32_t part) {
  std::array<uint32_t, 4> x{};
  __get_cpuid_count(leaf, part, &x[0], &x[1], &x[2], &x[3]);
  return x;
}

bool has_vnni() { return cpuid(7, 0)[2] & bit_AVX512VNNI; }
#else
bool has_vnni() { return false; }
#endif

Bits in_each_lane(float cell) { return Bits{} + std::bit_cast<uint32_t>(cell); }

// Room for one side's cells. It only grows.
View cells_for(i64 side, i64 rows, i64 columns) {
  thread_local std::array<Buffer, 2> buffers;
  const i64 stride = padded(columns) | LINE;
  if (len(buffers[side]) < rows * stride) buffers[side] = Buffer(rows * stride);
  return {buffers[side].data(), stride};
}

// A cell is four. Each side's scales follow its cells, and then the right's first sums.
template <bool HAS_VNNI> struct Int8 {
  static Floats begin(const Product& p, i64 /*row*/, i64 column) {
    return load(p.right[p.depth + 1] + column);
  }
  static Floats add(Floats sums, float left, Floats right) {
#ifdef __ARM_FEATURE_DOTPROD
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(in_each_lane(left)), "w"(right));
#else
    if constexpr (HAS_VNNI) {
      asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(in_each_lane(left)), "v"(right));
    } else {
      Bits pairs;
      asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+v"(sums), "=&v"(pairs)
          : "v"(in_each_lane(left)), "vm"(right), "vm"(Bits{} + 0x10001));
    }
#endif
    return sums;
  }
  static Floats end(const Product& p, Floats sums, i64 row, i64 column) {
    const Floats scales = p.left[row][p.depth] * load(p.right[p.depth] + column);
    return Fp32::begin(p, row, column) +
           scales * __builtin_convertvector(std::bit_cast<Ints>(sums), Floats);
  }
};

// Each row is scaled to ±127, about the middle.
View bytes_of(View from, i64 rows, i64 columns) {
  const i64 cells = (columns + 3) / 4;
  const View to = cells_for(0, rows, cells + LINE);
  const auto larger = [](Floats a, Floats b) {  // as integers, so that a NaN wins
    const Ints x = std::bit_cast<Ints>(a) & INT32_MAX, y = std::bit_cast<Ints>(b);
    return std::bit_cast<Floats>(x > y ? x : y);
  };
  for (i64 row = 0; row < rows; ++row) {
    Floats peaks = splat(1e-20F);
    for (i64 at = 0; at < columns; at += LANES) peaks = larger(load(from[row] + at), peaks);
    const float peak = across(peaks, larger), factor = 127 / peak;
    for (i64 at = 0; at < columns; at += LANES) {
      Floats rounded = load(from[row] + at) * factor + (ROUNDING + MIDDLE);
#if NCE_LANES == 16
      asm("vpmovdb %0, %x0" : "+v"(rounded));
#elif NCE_LANES == 4
      asm("xtn %0.4h, %0.4s; xtn %0.8b, %0.8h" : "+w"(rounded));
#else
      asm("vpshufb %1, %0, %0; vpermd %0, %2, %0"
          : "+v"(rounded)
          : "v"(Bits{} + 0x0C080400), "v"(Bits{0, 4}));
#endif
      std::memcpy(to[row] + at / 4, &rounded, LANES);  // the low bytes, which now come first
    }
    to[row][cells] = peak * (1.0F / 127);
  }
  return to;
}

}  // namespace

// To ±64, so that AVX2's sums of two products fit in 16 bits.
void Weights::quantise() {
  if (depth < 32 || depth > 1 << 16) return;  // it would save nothing, or overflow
  const i64 cells = (depth + 3) / 4;
  codes = Matrix((cells + 2) * (padded(width, PANEL) / PANEL), PANEL);
  for (i64 column = 0; column < width; ++column) {
    const View own = codes.from(column / PANEL * (cells + 2), column % PANEL);
    float peak = 1e-20F;
    for (i64 k = 0; k < depth; ++k) peak = max(peak, std::abs(at(k, column))) + 0 * at(k, column);
    i32 sum = 0;
    for (i64 k = 0; k < depth; ++k) {
      const auto code = int8_t(std::bit_cast<i32>(at(k, column) * (64 / peak) + ROUNDING));
      reinterpret_cast<int8_t*>(own[k / 4])[k % 4] = code, sum += code;
    }
    *own[cells] = peak / 64, *own[cells + 1] = std::bit_cast<float>(-MIDDLE * sum);
  }
}

void Weights::add_in_int8(View out, View start, View left, i64 rows) const {
  static const bool is_one_step = has_vnni();
  const i64 cells = (depth + 3) / 4;
  const View bytes = bytes_of(left, rows, depth);
  for (i64 at = 0; at < width; at += PANEL) {
    const View panel = codes.from(at / PANEL * (cells + 2));
    const Product p{out.from(0, at), start.from(0, at),     bytes, panel,
                    cells,           min(PANEL, width - at)};
    is_one_step ? multiply<Int8<LANES == 16>>(p, rows) : multiply<Int8<false>>(p, rows);
  }
}
#else
void Weights::quantise() {}
void Weights::add_in_int8(View, View, View, i64) const {}
#endif

#if NCE_LANES == 16
namespace {

// A cell is two neighbours along the depth.
struct Bf16 : Fp32 {
  static Floats add(Floats sums, float left, Floats right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(in_each_lane(left)), "v"(right));
    return sums;
  }
};

Floats paired(Floats low, Floats high) {
  return std::bit_cast<Floats>((std::bit_cast<Bits>(low) + 0x8000) >> 16 |
                               ((std::bit_cast<Bits>(high) + 0x8000) & 0xFFFF0000));
}

// Each two rows become one.
View pair_rows(View to, View from, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row += 2) {
    for (i64 at = 0; at < columns; at += LANES) {
      store(to[row / 2] + at,
            paired(load(from[row] + at), row + 1 < rows ? load(from[row + 1] + at) : Floats{}));
    }
  }
  return to;
}

// An odd column is paired with the padding, which the other side's zeros cancel.
View pair_columns(View from, i64 rows, i64 columns) {
  const View to = cells_for(0, padded(rows, 4), (columns + 1) / 2);
  for (i64 row = 0; row < rows; ++row) {
    for (i64 at = 0; at < columns; at += 2 * LANES) {
      const Floats second = at + LANES < columns ? load(from[row] + at + LANES) : Floats{};
      Floats cells;
      asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(cells) : "v"(load(from[row] + at)), "v"(second));
      store(to[row] + at / 2, cells);
    }
  }
  return to;
}

void times_pairs(View out, View start, View left, View pairs, i64 rows, i64 depth, i64 width) {
  for (i64 done = 0; done < depth; done += BLOCK_DEPTH) {
    const i64 own = min(depth - done, BLOCK_DEPTH), cells = (own + 1) / 2;
    const View part = left.from(0, done);
    const View paired =
        left.step == 1
            ? pair_columns(part, rows, own)
            : pair_rows(cells_for(0, cells, rows), part.transposed(), own, rows).transposed();
    multiply<Bf16>({out, done ? out : start, paired, pairs.from(done / 2), cells, width}, rows);
  }
}

}  // namespace

bool has_fast_bf16() {
  // Intel's have the instruction too, but it is not known to pay there.
  return cpuid(7, 1)[0] & bit_AVX512BF16 && cpuid(0, 0)[1] == signature_AMD_ebx;
}

void matmul_in_bf16(View out, View start, View left, View right, i64 rows, i64 depth, i64 width) {
  if (min(depth, width) < LEAST_BF16) return matmul(out, start, left, right, rows, depth, width);
  for (i64 done = 0; done < depth; done += BLOCK_DEPTH) {
    const i64 own = min(depth - done, BLOCK_DEPTH);
    const View pairs = pair_rows(cells_for(1, (own + 1) / 2, width), right.from(done), own, width);
    times_pairs(out, done ? out : start, left.from(0, done), pairs, rows, own, width);
  }
}
#else
bool has_fast_bf16() { return false; }
void matmul_in_bf16(View out, View start, View left, View right, i64 rows, i64 depth, i64 width) {
  matmul(out, start, left, right, rows, depth, width);
}
constexpr auto times_pairs = matmul;
#endif

Factor::Factor(i64 rows, i64 columns, bool in_bf16)
    : columns(columns), in_bf16(in_bf16 && min(rows, columns) >= LEAST_BF16) {
  plain = Matrix::skewed(rows, columns), transposed = Matrix::skewed(padded(columns, 4), rows);
}

void Factor::set(View from, i64 first, i64 count) {
#if NCE_LANES == 16
  if (in_bf16) {
    pair_rows(plain.from(first / 2), from, count, columns);
    return transpose(transposed.from(0, first), pair_columns(from, count, columns), count,
                     columns / 2);
  }
#endif
  for (i64 row = 0; row < count; ++row) copy(plain[first + row], from[row], columns);
  transpose(transposed.from(0, first), from, count, columns);
}

void Factor::times(View out, View start, View left, i64 count, i64 rows, i64 width,
                   i64 column) const {
  (in_bf16 ? times_pairs : matmul)(out, start, left, plain.from(0, column), count, rows, width);
}

void Factor::transposed_times(View out, View start, View left, i64 count, i64 rows, i64 width,
                              i64 column) const {
  const View part = transposed.from(in_bf16 ? column / 2 : column);
  (in_bf16 ? times_pairs : matmul)(out, start, left, part, count, width, rows);
}

}  // namespace NCE_ISA
