#include "text/cleaning.h"

namespace NCE_ISA {
namespace {

constexpr i64 WHITE_SPACE_CLASS = 3;

// Removes the first line from the text, and returns it without its line feed.
Text take_first_line(Text& text) {
  const Text line = text.substr(0, text.find('\n'));
  text.remove_prefix(min(line.size() + 1, text.size()));
  return line;
}

// What the bytes of a line show, without decoding them. Each byte sets at most these two bits.
constexpr u8 IS_DOUBTFUL_BIT = 0x01;
constexpr u8 IS_BEYOND_ASCII_BIT = 0x80;

// A block of bytes fills the narrowest vector of any instruction set.
constexpr i64 BLOCK_SIZE = 16;
using ByteBlock = u8 __attribute__((vector_size(BLOCK_SIZE)));

// Returns the bits of a byte, given the one before it. `T` is a u8 or a ByteBlock.
template <class T> [[gnu::always_inline]] inline T survey(T before, T byte) {
  const auto is_doubtful =
      T((byte < ' ') | ((before == ' ') & (byte == ' ')) | ((before == 's') & (byte == '>')));
  return (is_doubtful & IS_DOUBTFUL_BIT) | (byte & IS_BEYOND_ASCII_BIT);
}

// Surveys the block that starts there. It reads the byte before it too.
[[gnu::always_inline]] inline ByteBlock survey_block(const char* start) {
  ByteBlock before;
  ByteBlock bytes;
  std::memcpy(&before, start - 1, BLOCK_SIZE);
  std::memcpy(&bytes, start, BLOCK_SIZE);
  return survey(before, bytes);
}

// Returns the bits that are set in any byte of the block.
u8 combine_bits(ByteBlock block) {
  const auto halves = std::bit_cast<std::array<u64, 2>>(block);
  u64 bits = halves[0] | halves[1];
  bits |= bits >> 32;
  bits |= bits >> 16;
  bits |= bits >> 8;
  return u8(bits);
}

// Returns the bits that any of a line's bytes sets. The line must not be empty.
u8 survey_line(Text line) {
  // The line is taken to lie between spaces, which makes a space at either end doubtful.
  u8 bits = survey<u8>(' ', line.front()) | survey<u8>(line.back(), ' ');
  if (len(line) <= BLOCK_SIZE) {
    for (i64 i = 1; i < len(line); ++i) {
      bits |= survey<u8>(line[i - 1], line[i]);
    }
    return bits;
  }
  // The last block overlaps the one before it, so that no byte is left over.
  const i64 last_start = len(line) - BLOCK_SIZE;
  ByteBlock block_bits = survey_block(&line[last_start]);
  for (i64 start = 1; start < last_start; start += BLOCK_SIZE) {
    block_bits |= survey_block(&line[start]);
  }
  return bits | combine_bits(block_bits);
}

// Whether a character is always doubtful, or two neighbours are both DOUBTFUL_IN_PAIRS. Those are
// exactly the cases in which two neighbours' classes add up to more than 1.
bool has_doubtful_character(Text line, const CharacterClasses& classes) {
  constexpr u64 HIGH_BITS = 0x8080808080808080;
  i64 previous_class = 0;
  while (!line.empty()) {
    if (line.size() >= sizeof(u64) && (load_u64(line.data()) & HIGH_BITS) == 0) {
      previous_class = 0;  // ASCII has been judged by `survey_line`.
      line.remove_prefix(sizeof(u64));
      continue;
    }
    const DecodedCharacter character = decode_first(line);
    const i64 current_class = classes[character.code];
    if (current_class + previous_class > 1) {
      return true;
    }
    previous_class = current_class;
    line.remove_prefix(character.size);
  }
  return false;
}

bool is_doubtful_line(Text line, const CharacterClasses& classes) {
  if (line.empty()) {
    return true;
  }
  const u8 bits = survey_line(line);
  if ((bits & IS_DOUBTFUL_BIT) != 0) {
    return true;
  }
  return (bits & IS_BEYOND_ASCII_BIT) != 0 && has_doubtful_character(line, classes);
}

// Removes the commonest white space from a line's ends: indentation, and the CR of CR LF.
Text without_margins(Text line) {
  while (!line.empty() && (line.back() == ' ' || line.back() == '\r')) {
    line.remove_suffix(1);
  }
  while (!line.empty() && (line.front() == ' ' || line.front() == '\t')) {
    line.remove_prefix(1);
  }
  return line;
}

// Writes a line's words with single spaces between them, and returns what it has written.
Text write_single_spaced(char* const start, Text line, const CharacterClasses& classes) {
  char* out = start;
  while (!line.empty()) {
    const DecodedCharacter character = decode_first(line);
    if (character.code == ' ' || classes[character.code] == WHITE_SPACE_CLASS) {
      if (out != start && out[-1] != ' ') {
        *out++ = ' ';
      }
      line.remove_prefix(character.size);
      continue;
    }
    for (const char byte : line.substr(0, character.size)) {
      *out++ = byte;
    }
    line.remove_prefix(character.size);
    // Inside a run of ASCII, the blocks that have nothing doubtful are copied whole.
    while (character.size == 1 && len(line) >= BLOCK_SIZE &&
           combine_bits(survey_block(&line.front())) == 0) {
      std::memcpy(out, line.data(), BLOCK_SIZE);
      out += BLOCK_SIZE;
      line.remove_prefix(BLOCK_SIZE);
    }
  }
  return without_margins({start, out});
}

}  // namespace

vector<i64> find_lines_to_clean(In<u8> text, const CharacterClasses& classes) {
  vector<i64> line_indices;
  Text rest = as_text(text);
  for (i64 index = 0; !rest.empty(); ++index) {
    if (is_doubtful_line(take_first_line(rest), classes)) {
      line_indices.push_back(index);
    }
  }
  return line_indices;
}

std::tuple<vector<u8>, vector<i64>, vector<i64>> tidy_white_space(In<u8> text, In<i64> record_ends,
                                                                  const CharacterClasses& classes) {
  vector<u8> new_text(text.size());  // No line grows.
  vector<i64> new_record_ends;
  vector<i64> doubtful_lines;
  new_record_ends.reserve(record_ends.size());
  char* const first = reinterpret_cast<char*>(new_text.data());
  char* out = first;
  i64 num_lines = 0;
  i64 record_start = 0;
  for (const i64 record_end : record_ends) {
    require(record_start <= record_end && record_end <= len(text));
    Text record = as_text(text).substr(record_start, record_end - record_start);
    require(record.empty() || record.back() == '\n', "a record must end with a line feed");
    while (!record.empty()) {
      Text line = without_margins(take_first_line(record));
      bool is_doubtful = is_doubtful_line(line, classes);
      if (is_doubtful) {
        line = write_single_spaced(out, line, classes);
        is_doubtful = is_doubtful_line(line, classes);
      } else {
        std::ranges::copy(line, out);
      }
      if (line.empty()) {
        continue;
      }
      if (is_doubtful) {
        doubtful_lines.push_back(num_lines);
      }
      out += line.size();
      *out++ = '\n';
      ++num_lines;
    }
    new_record_ends.push_back(out - first);
    record_start = record_end;
  }
  new_text.resize(out - first);
  return {std::move(new_text), std::move(new_record_ends), std::move(doubtful_lines)};
}

}  // namespace NCE_ISA
