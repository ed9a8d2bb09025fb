#include "text/query_formatter.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <numbers>

#include "text/characters.h"
#include "text/numbers.h"

namespace NCE_ISA {
namespace {

// Each function here that writes returns the end of what it has written. It may overwrite some
// bytes beyond that, since a copy of a fixed size needs no branch on the size.

constexpr i64 MAX_INTEGER_BYTES = 20;
constexpr i64 MAX_DECIMAL_BYTES = 320;  // The largest double has 309 digits before its point.
// The most that a token and its record's total can need, without the token's spelling.
constexpr i64 MAX_FIGURE_BYTES = 1024;
constexpr i64 USUAL_BYTES_PER_TOKEN = 32;

char* write_literal(char* out, Text text) { return std::ranges::copy(text, out).out; }

char* write_spelling(char* out, In<u8> spellings, i64 start, i64 size) {
  constexpr i64 SHORT_SIZE = 32;
  if (size <= SHORT_SIZE && start + SHORT_SIZE <= len(spellings)) {
    std::memcpy(out, spellings.data() + start, SHORT_SIZE);
  } else {
    std::copy_n(spellings.data() + start, size, out);
  }
  return out + size;
}

constexpr u64 EIGHT_DIGIT_LIMIT = 100'000'000;
constexpr u64 ASCII_ZEROS = 0x3030303030303030;

// Returns the eight decimal digits of a number below 10⁸, one in each byte, with the first digit in
// the lowest byte. It halves the digits three times, and each time divides all the parts at once.
u64 split_into_digits(u64 number) {
  const u64 fours = number / 10'000 | (number % 10'000) << 32;
  const u64 high_twos = (fours * 10'486 >> 20) & 0x0000007F0000007F;  // each part over 100
  const u64 twos = high_twos | (fours - 100 * high_twos) << 16;
  const u64 high_ones = (twos * 103 >> 10) & 0x000F000F000F000F;  // each part over 10
  return high_ones | (twos - 10 * high_ones) << 8;
}

// Writes the last `count` of the eight digits from `split_into_digits`.
char* write_last_digits(char* out, u64 digits, i64 count) {
  const u64 characters = (digits | ASCII_ZEROS) >> (8 * (8 - count));
  std::memcpy(out, &characters, sizeof characters);
  return out + count;
}

// Writes a number that is not negative.
char* write_integer(char* out, u64 number) {
  if (number >= EIGHT_DIGIT_LIMIT) {
    return std::to_chars(out, out + MAX_INTEGER_BYTES, number).ptr;
  }
  const u64 digits = split_into_digits(number);
  const i64 num_leading_zeros = std::countr_zero(digits) / 8;
  return write_last_digits(out, digits, max<i64>(8 - num_leading_zeros, 1));
}

// Writes a natural logarithm in base 10, exactly as Python's format ".6f" would.
char* write_log10(char* out, double natural_log) {
  constexpr u64 ONE = 1'000'000;
  const double number = natural_log / std::numbers::ln10;
  if (std::isnan(number)) {
    return write_literal(out, "nan");
  }
  const std::optional<u64> millionths = round_scaled(number, ONE);
  if (!millionths) {
    return out + std::snprintf(out, MAX_DECIMAL_BYTES, "%.6f", number);
  }
  if (std::signbit(number)) {
    *out++ = '-';
  }
  const u64 whole_part = *millionths / ONE;
  if (whole_part < 10) {  // as it is for nearly every token
    *out++ = char('0' + whole_part);
  } else {
    out = write_integer(out, whole_part);
  }
  *out++ = '.';
  return write_last_digits(out, split_into_digits(*millionths % ONE), 6);
}

}  // namespace

// Writes what follows a token's spelling, and adds the token to the totals.
inline char* QueryFormatter::write_token(char* out, i32 id, double log_prob) {
  const bool is_oov = id < 0;
  *out++ = '=';
  out = write_integer(out, is_oov || id == settings.unk_id ? 0 : u64(id) + 1);
  *out++ = ' ';
  out = write_integer(out, order);
  *out++ = ' ';
  out = write_log10(out, log_prob);
  *out++ = '\t';

  order = id == settings.end_id ? settings.first_order : min(order + 1, settings.max_order);
  num_tokens += 1;
  nats -= log_prob;
  if (is_oov) {
    num_oov += 1;
    num_oov_in_record += 1;
  } else {
    known_nats -= log_prob;
  }
  return out;
}

inline char* QueryFormatter::write_record_total(char* out, double log_prob) {
  out = write_literal(out, "Total: ");
  out = write_log10(out, log_prob);
  out = write_literal(out, " OOV: ");
  out = write_integer(out, num_oov_in_record);
  *out++ = '\n';
  order = settings.first_order;
  num_oov_in_record = 0;
  return out;
}

vector<u8> QueryFormatter::format(In<u8> spellings, In<i64> starts, In<i64> ends, In<i32> ids,
                                  In<double> log_probs, In<i64> record_ends,
                                  In<double> record_log_probs, bool lists_line_ends) {
  require(len(starts) == len(ids) && len(ends) == len(ids) && len(log_probs) == len(ids));
  require(len(record_log_probs) == len(record_ends));
  vector<u8> text(len(ids) * USUAL_BYTES_PER_TOKEN);
  i64 text_size = 0;
  i64 record = 0;
  for (i64 i = 0; i < len(ids); ++i) {
    require(0 <= starts[i] && starts[i] <= ends[i] && ends[i] <= len(spellings));
    const i64 spelling_size = ends[i] - starts[i];
    const i64 needed_size = text_size + spelling_size + MAX_FIGURE_BYTES;
    if (needed_size > len(text)) {
      text.resize(needed_size + len(text));
    }
    char* const text_start = reinterpret_cast<char*>(text.data());
    char* out = text_start + text_size;
    const bool is_listed = lists_line_ends || ids[i] != settings.end_id;
    if (is_listed && !std::isnan(log_probs[i])) {
      out = write_spelling(out, spellings, starts[i], spelling_size);
      out = write_token(out, ids[i], log_probs[i]);
    }
    if (record < len(record_ends) && record_ends[record] == i + 1) {
      out = write_record_total(out, record_log_probs[record]);
      ++record;
    }
    text_size = out - text_start;
  }
  require(record == len(record_ends));
  text.resize(text_size);
  return text;
}

}  // namespace NCE_ISA
