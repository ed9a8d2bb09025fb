// Matrix products in bf16, for training, and `RightOperand`, which may be stored in bf16.
//
// A cell holds two bf16 numbers that are neighbours along the depth, and the sums are in fp32. Only
// the AVX-512 build has this. The instructions are in assembly, so that the same build also serves
// processors without them.
#if NCE_LANES == 16
#include <cpuid.h>
#endif

#include "simd/tiles.h"

namespace NCE_ISA {
namespace {

// If the right operand has fewer rows or columns than this, bf16 saves no time.
constexpr i64 MIN_BF16_SIZE = 32;

#if NCE_LANES == 16

struct Cpuid {
  u32 eax = 0;
  u32 ebx = 0;
  u32 ecx = 0;
  u32 edx = 0;
};

// Not every compiler's runtime has what `__builtin_cpu_supports` needs.
Cpuid read_cpuid(u32 leaf, u32 subleaf) {
  Cpuid result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

// The arithmetic for tiles.h.
struct Bf16 : Fp32 {
  static Floats multiply_add(Floats sums, const float* left, const float* right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(broadcast_cell(*left)), "v"(load(right)));
    return sums;
  }
};

// Rounds both vectors to bf16, and packs them into the low and the high halves of cells.
Floats pack_cells(Floats low, Floats high) {
  constexpr u32 HALF_UNIT = 0x8000;  // of the last bit that bf16 keeps
  const Uints low_half = (std::bit_cast<Uints>(low) + HALF_UNIT) >> 16;
  const Uints high_half = (std::bit_cast<Uints>(high) + HALF_UNIT) & 0xFFFF0000;
  return std::bit_cast<Floats>(low_half | high_half);
}

// Packs each two rows of `matrix` into one row of `cells`. An odd last row is paired with zeros.
void pack_row_pairs(View cells, View matrix, i64 num_rows, i64 num_columns) {
  for (i64 row = 0; row < num_rows; row += 2) {
    for (i64 i = 0; i < num_columns; i += LANES) {
      const Floats second = row + 1 < num_rows ? load(matrix[row + 1] + i) : Floats{};
      store(cells[row / 2] + i, pack_cells(load(matrix[row] + i), second));
    }
  }
}

// Packs each two columns into one column of cells, in this thread's workspace. An odd last column
// is paired with the padding, which the zeros of the other operand cancel.
View pack_column_pairs(View matrix, i64 num_rows, i64 num_columns) {
  const View cells =
      cell_workspace(LEFT_OPERAND, round_up(num_rows, TRANSPOSE_BLOCK), ceil_div(num_columns, 2));
  for (i64 row = 0; row < num_rows; ++row) {
    for (i64 i = 0; i < num_columns; i += 2 * LANES) {
      const Floats second = i + LANES < num_columns ? load(matrix[row] + i + LANES) : Floats{};
      Floats packed;
      asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(packed) : "v"(load(matrix[row] + i)), "v"(second));
      store(cells[row] + i / 2, packed);
    }
  }
  return cells;
}

// Packs a left operand, which may be a transposed view, into this thread's workspace.
View pack_left_operand(View left, i64 num_rows, i64 depth) {
  if (left.column_stride == 1) {
    return pack_column_pairs(left, num_rows, depth);
  }
  const View cells = cell_workspace(LEFT_OPERAND, ceil_div(depth, 2), num_rows);
  pack_row_pairs(cells, left.transposed(), depth, num_rows);
  return cells.transposed();
}

// `matmul` for a right operand whose rows are already packed in pairs.
void matmul_packed(View out, View addend, View left, View right_cells, i64 num_rows, i64 depth,
                   i64 width) {
  for (i64 first = 0; first < depth; first += BLOCK_DEPTH) {
    const i64 block_depth = min(depth - first, BLOCK_DEPTH);
    const Product block{.out = out,
                        .addend = first == 0 ? addend : out,
                        .left = pack_left_operand(left.from(0, first), num_rows, block_depth),
                        .right = right_cells.from(first / 2),
                        .depth = ceil_div(block_depth, 2),
                        .width = width};
    compute_product<Bf16>(block, num_rows);
  }
}

#else
constexpr auto matmul_packed = matmul;  // It is never called, since `has_fast_bf16` is false.
#endif

}  // namespace

#if NCE_LANES == 16

bool has_fast_bf16() {
  // Intel's processors have the instruction too, but it is not known to save time there.
  const bool is_amd = read_cpuid(0, 0).ebx == signature_AMD_ebx;
  return is_amd && (read_cpuid(7, 1).eax & bit_AVX512BF16) != 0;
}

void matmul_bf16(View out, View addend, View left, View right, i64 num_rows, i64 depth, i64 width) {
  if (min(depth, width) < MIN_BF16_SIZE) {
    matmul(out, addend, left, right, num_rows, depth, width);
    return;
  }
  for (i64 first = 0; first < depth; first += BLOCK_DEPTH) {
    const i64 block_depth = min(depth - first, BLOCK_DEPTH);
    const View right_cells = cell_workspace(RIGHT_OPERAND, ceil_div(block_depth, 2), width);
    pack_row_pairs(right_cells, right.from(first), block_depth, width);
    matmul_packed(out, first == 0 ? addend : out, left.from(0, first), right_cells, num_rows,
                  block_depth, width);
  }
}

#else

bool has_fast_bf16() { return false; }

void matmul_bf16(View out, View addend, View left, View right, i64 num_rows, i64 depth, i64 width) {
  matmul(out, addend, left, right, num_rows, depth, width);
}

#endif

RightOperand::RightOperand(i64 num_rows, i64 num_columns, bool use_bf16)
    : matrix(Matrix::with_odd_stride(num_rows, num_columns)),
      transposed(Matrix::with_odd_stride(round_up(num_columns, TRANSPOSE_BLOCK), num_rows)),
      total_columns(num_columns),
      is_bf16(use_bf16 && min(num_rows, num_columns) >= MIN_BF16_SIZE) {}

void RightOperand::set_rows(View rows, i64 first_row, i64 count) {
#if NCE_LANES == 16
  if (is_bf16) {
    pack_row_pairs(matrix.from(first_row / 2), rows, count, total_columns);
    const View column_pairs = pack_column_pairs(rows, count, total_columns);
    transpose(transposed.from(0, first_row), column_pairs, count, total_columns / 2);
    return;
  }
#endif
  for (i64 row = 0; row < count; ++row) {
    copy(matrix[first_row + row], rows[row], total_columns);
  }
  transpose(transposed.from(0, first_row), rows, count, total_columns);
}

void RightOperand::multiply(View out, View addend, View left, i64 count, i64 num_rows,
                            i64 num_columns, i64 first_column) const {
  const auto product = is_bf16 ? matmul_packed : matmul;
  product(out, addend, left, matrix.from(0, first_column), count, num_rows, num_columns);
}

void RightOperand::multiply_transposed(View out, View addend, View left, i64 count, i64 num_rows,
                                       i64 num_columns, i64 first_column) const {
  const auto product = is_bf16 ? matmul_packed : matmul;
  const View block = transposed.from(is_bf16 ? first_column / 2 : first_column);
  product(out, addend, left, block, count, num_columns, num_rows);
}

}  // namespace NCE_ISA
