#include "tables/embedding_table.h"

#include <array>

namespace NCE_ISA {
namespace {

constexpr float MIDDLE_CODE = 127.5F;  // of 8 bits

// Reads LANES bytes, one into each lane.
inline Ints load_bytes(const u8* bytes) {
  Ints lanes{};
  for (i64 lane = 0; lane < LANES; ++lane) {
    lanes[lane] = bytes[lane];
  }
  return lanes;
}

}  // namespace

EmbeddingTable::EmbeddingTable(const vector<Tier>& tiers, i64 num_rows, i64 dim)
    : row_count(num_rows), row_size(dim) {
  i64 remaining_rows = num_rows;
  for (const Tier& tier : tiers) {
    const bool has_scales = tier.bits == 8 || tier.bits == 4 || tier.bits == 2;
    require(has_scales || tier.bits == 32 || tier.bits == 0);
    require(tier.num_rows >= 0 && tier.num_rows <= remaining_rows);
    require(len(tier.codes) == tier.num_rows * bytes_per_row(tier));
    require(tier.bits == 32 || len(tier.mean) == dim);
    require(!has_scales || len(tier.scales) == tier.num_rows);
    remaining_rows -= tier.num_rows;
    if (tier.num_rows > 0) {
      this->tiers.push_back(tier);
    }
  }
  require(remaining_rows == 0);
}

inline EmbeddingTable::Location EmbeddingTable::locate(i64 row) const {
  const Tier* tier = tiers.data();
  while (row >= tier->num_rows) {
    row -= tier->num_rows;
    ++tier;
  }
  return {*tier, row};
}

inline void EmbeddingTable::prefetch_in_tier(const Tier& tier, i64 index) const {
  const i64 num_bytes = bytes_per_row(tier);
  for (i64 offset = 0; offset < num_bytes; offset += CACHE_LINE_BYTES) {
    prefetch(&tier.codes[index * num_bytes + offset]);
  }
  if (!tier.scales.empty()) {
    prefetch(tier.scales.data() + index);
  }
}

void EmbeddingTable::prefetch_rows(In<i32> rows) const {
  if (tiers.size() == 1) {
    const Tier only_tier = tiers[0];  // a copy, which the compiler can keep in registers
    for (const i32 row : rows) {
      prefetch_in_tier(only_tier, row);
    }
    return;
  }
  for (const i32 row : rows) {
    const auto [tier, index] = locate(row);
    prefetch_in_tier(tier, index);
  }
}

// If it ACCUMULATES, it adds `weight` times the row to `to`. Otherwise it writes the row there.
// Stored rows are not padded, so each loop over vectors has a scalar tail.
template <bool ACCUMULATES>
inline void EmbeddingTable::decode_row(i64 row, float weight, float* __restrict to) const {
  const auto [tier, index] = locate(row);
  const i64 num_bytes = bytes_per_row(tier);
  const i64 bits = tier.bits;
  const i64 num_elements = row_size;
  const u8* codes = tier.codes.data() + index * num_bytes;
  const auto put_vector = [&](i64 i, Floats values) {
    store(to + i, ACCUMULATES ? load(to + i) + values * weight : values);
  };
  const auto put_scalar = [&](i64 i, float value) {
    to[i] = ACCUMULATES ? to[i] + value * weight : value;
  };

  if (bits == 32 || bits == 0) {
    // The floats are read by memcpy, since bytes in a file need not be aligned.
    const u8* floats = bits == 32 ? codes : reinterpret_cast<const u8*>(tier.mean.data());
    i64 i = 0;
    for (; i + LANES <= num_elements; i += LANES) {
      Floats values;
      std::memcpy(&values, floats + i * sizeof(float), sizeof values);
      put_vector(i, values);
    }
    for (; i < num_elements; ++i) {
      float value = 0;
      std::memcpy(&value, floats + i * sizeof(float), sizeof value);
      put_scalar(i, value);
    }
    return;
  }

  const i32 max_code = (1 << bits) - 1;
  const float middle_code = float(max_code) / 2;
  const float scale = tier.scales[index];
  const float* mean = tier.mean.data();
  // Each pass over the bytes unpacks the next bits, which hold the elements from `first` on.
  i32 shift = 0;
  for (i64 first = 0; first < num_elements; first += num_bytes) {
    const i64 count = min(num_bytes, num_elements - first);
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) {
      const Floats unpacked = to_floats((load_bytes(codes + i) >> shift) & max_code);
      put_vector(first + i, load(mean + first + i) + scale * (unpacked - middle_code));
    }
    for (; i < count; ++i) {
      const auto unpacked = float((i32{codes[i]} >> shift) & max_code);
      put_scalar(first + i, mean[first + i] + scale * (unpacked - middle_code));
    }
    shift += i32(bits);
  }
}

void EmbeddingTable::read_row(i64 row, float* to) const { decode_row<false>(row, 1, to); }

// A run's tables and those of a plain export have a single tier, and get a loop of their own.
void EmbeddingTable::read_rows(In<i32> rows, View to) const {
  const bool is_simple = tiers.size() == 1 && row_size % LANES == 0;
  if (!is_simple || tiers[0].bits < 8) {
    for (i64 i = 0; i < len(rows); ++i) {
      read_row(rows[i], to[i]);
    }
    return;
  }
  const Tier tier = tiers[0];
  with_known_width(row_size, [&](auto width) {
    for (i64 i = 0; i < len(rows); ++i) {
      const i64 row = rows[i];
      for (i64 column = 0; column < width; column += LANES) {
        Floats values;
        if (tier.bits == 32) {
          std::memcpy(&values, &tier.codes[(row * width + column) * sizeof(float)], sizeof values);
        } else {
          const Floats codes = to_floats(load_bytes(&tier.codes[row * width + column]));
          values = load(&tier.mean[column]) + tier.scales[row] * (codes - MIDDLE_CODE);
        }
        store(to[i] + column, values);
      }
    }
  });
}

// The fast path of `add_rows`, for a single tier of 8 bits. It goes over all the rows for a few
// vectors of the sum, which keeps that part of the sum in registers.
template <i64 NUM_VECTORS>
void EmbeddingTable::add_8_bit_columns(In<WeightedRow> rows, i64 first_column, float* to) const {
  const Tier& tier = tiers[0];
  std::array<Floats, NUM_VECTORS> sums{};
  float total_weight = 0;
  for (const auto [row, weight] : rows) {
    const u8* codes = tier.codes.data() + row * row_size + first_column;
    const float factor = weight * tier.scales[row];
    total_weight += weight;
#pragma GCC unroll 16
    for (i64 vec = 0; vec < NUM_VECTORS; ++vec) {
      sums[vec] += factor * (to_floats(load_bytes(codes + vec * LANES)) - MIDDLE_CODE);
    }
  }
#pragma GCC unroll 16
  for (i64 vec = 0; vec < NUM_VECTORS; ++vec) {
    const i64 i = first_column + vec * LANES;
    store(to + i, load(to + i) + sums[vec] + total_weight * load(&tier.mean[i]));
  }
}

// The fast path for a single tier of floats, as fastText's models have.
void EmbeddingTable::add_float_rows(In<WeightedRow> rows, float* to) const {
  const u8* bytes = tiers[0].codes.data();
  for (i64 column = 0; column < row_size; column += LANES) {
    Floats sum = load(to + column);
    for (const auto [row, weight] : rows) {
      Floats numbers;  // In a file of fastText's they may lie at any address.
      std::memcpy(&numbers, bytes + (row * row_size + column) * sizeof(float), sizeof numbers);
      sum += weight * numbers;
    }
    store(to + column, sum);
  }
}

void EmbeddingTable::prefetch_weighted_rows(In<WeightedRow> rows) const {
  for (const auto [row, weight] : rows) {
    const auto [tier, index] = locate(row);
    prefetch_in_tier(tier, index);
  }
}

void EmbeddingTable::add_rows(In<WeightedRow> rows, float* to) const {
  prefetch_weighted_rows(rows);
  add_loaded_rows(rows, to);
}

void EmbeddingTable::add_loaded_rows(In<WeightedRow> rows, float* to) const {
  if (tiers.size() == 1 && tiers[0].bits == 32 && row_size % LANES == 0) {
    add_float_rows(rows, to);
    return;
  }
  if (tiers.size() == 1 && tiers[0].bits == 8 && row_size % CACHE_LINE_FLOATS == 0) {
    constexpr i64 MAX_VECTORS = NCE_REGISTERS / 2;
    i64 column = 0;
    for (; column + MAX_VECTORS * LANES <= row_size; column += MAX_VECTORS * LANES) {
      add_8_bit_columns<MAX_VECTORS>(rows, column, to);
    }
    for (; column < row_size; column += CACHE_LINE_FLOATS) {
      add_8_bit_columns<CACHE_LINE_FLOATS / LANES>(rows, column, to);
    }
    return;
  }
  for (const auto [row, weight] : rows) {
    decode_row<true>(row, weight, to);
  }
}

}  // namespace NCE_ISA
