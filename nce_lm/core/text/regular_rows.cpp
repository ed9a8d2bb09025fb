#include "text/regular_rows.h"

#include <optional>

#include "text/characters.h"

namespace NCE_ISA {
namespace {

bool has_byte(Text text, char byte) { return text.find(byte) != Text::npos; }

// Returns the size of the cell that a row starts with, with any quotes, or NONE if it is irregular.
i64 measure_cell(Text row, char delimiter) {
  if (!row.starts_with('"')) {
    return i64(min(row.find(delimiter), row.size()));
  }
  size_t quote = row.find('"', 1);
  while (quote != Text::npos && row.substr(quote + 1).starts_with('"')) {
    quote = row.find('"', quote + 2);
  }
  // In TSV, a tab between quotes may show that they are only text.
  if (quote == Text::npos || (delimiter == '\t' && has_byte(row.substr(0, quote), '\t'))) {
    return NONE;
  }
  return i64(quote) + 1;
}

// Returns a row's cell in that column as it is written, or nothing if the row is irregular.
std::optional<Text> find_cell(Text row, char delimiter, i64 column, i64 num_columns) {
  const std::array<char, 6> blanks{delimiter, '"', ' ', '\t', '\f', '\v'};
  const bool is_blank = row.find_first_not_of(blanks.data(), 0, blanks.size()) == Text::npos;
  if (is_blank || has_byte(row, '\r')) {
    return std::nullopt;
  }
  Text wanted_cell;
  for (i64 index = 0; index < num_columns; ++index) {
    if (index > 0) {
      if (!row.starts_with(delimiter)) {
        return std::nullopt;
      }
      row.remove_prefix(1);
    }
    const i64 size = measure_cell(row, delimiter);
    if (size == NONE) {
      return std::nullopt;
    }
    if (index == column) {
      wanted_cell = row.substr(0, size);
    }
    row.remove_prefix(size);
  }
  if (!row.empty()) {
    return std::nullopt;
  }
  return wanted_cell;
}

// Bytes of the vector's own type are copied all at once, where `char`s would go one by one.
void append_text(vector<u8>& out, Text text) {
  const u8* const bytes = reinterpret_cast<const u8*>(text.data());
  out.insert(out.end(), bytes, bytes + text.size());
}

void append_unquoted(vector<u8>& out, Text cell) {
  if (cell.starts_with('"')) {
    cell = cell.substr(1, cell.size() - 2);
    for (size_t quote = cell.find('"'); quote != Text::npos; quote = cell.find('"')) {
      append_text(out, cell.substr(0, quote + 1));
      cell.remove_prefix(quote + 2);  // The quote is doubled.
    }
  }
  append_text(out, cell);
}

}  // namespace

std::tuple<vector<u8>, vector<i64>> read_regular_rows(In<u8> lines, u8 delimiter, i64 column,
                                                      i64 num_columns) {
  require(0 <= column && column < num_columns);
  vector<u8> cells;
  vector<i64> ends;
  cells.reserve(lines.size());
  Text rest = as_text(lines);
  for (size_t size = rest.find('\n'); size != Text::npos; size = rest.find('\n')) {
    Text row = rest.substr(0, size);
    rest.remove_prefix(size + 1);
    if (row.ends_with('\r')) {
      row.remove_suffix(1);
    }
    const std::optional<Text> cell = find_cell(row, char(delimiter), column, num_columns);
    if (!cell) {
      break;
    }
    append_unquoted(cells, *cell);
    cells.push_back('\n');
    ends.push_back(len(cells));
  }
  return {std::move(cells), std::move(ends)};
}

}  // namespace NCE_ISA
