#include "text.h"

#include <array>
#include <bit>
#include <cmath>

namespace NCE_ISA {
namespace {

constexpr u64 ONES = 0x0101010101010101;

u64 mixed(u64 number) { return (number ^ number >> 32) * GOLDEN; }

// Without the bytes that lie beyond a short word.
u64 head_of(const u8* word, i64 size) {
  return eight_bytes(word) << 8 * (8 - std::clamp<i64>(size, 1, 8));
}

// A word's first and last eight bytes are read with no branch, as most have no others.
u64 hash_of(const u8* word, i64 size) {
  const i64 last = max<i64>(size - 8, 0);
  u64 hash = mixed(head_of(word, size) + size);
  for (i64 at = 8; at < last; at += 8) hash = mixed(hash + eight_bytes(word + at));
  return mixed(hash + head_of(word + last, size)) >> 32;
}

bool is_same(const u8* one, const u8* other, i64 size) {
  const i64 last = max<i64>(size - 8, 0);
  u64 differences = head_of(one, size) ^ head_of(other, size);
  differences |= head_of(one + last, size) ^ head_of(other + last, size);
  for (i64 at = 8; at < last; at += 8)
    differences |= eight_bytes(one + at) ^ eight_bytes(other + at);
  return !differences;
}

// The highest bit of each byte that is a space or LF.
u64 blanks_in(u64 bytes) {
  const auto nonzero = [](u64 x) { return ((x & 0x7F * ONES) + 0x7F * ONES) | x; };
  return ~(nonzero(bytes ^ ' ' * ONES) & nonzero(bytes ^ '\n' * ONES)) & 0x80 * ONES;
}

// Calls `visit(at, hash)` for every run of that length.
template <class Visit> void for_each_run(In<u8> text, i64 length, Visit visit) {
  u64 hash = 0, power = 1;
  for (i64 at = 0; at < min(length - 1, len(text)); ++at)
    hash = hash * GOLDEN + text[at], power *= GOLDEN;
  for (i64 at = 0; at + length <= len(text); ++at) {
    hash = hash * GOLDEN + text[at + length - 1];
    visit(at, hash * GOLDEN);
    hash -= power * text[at];
  }
}

}  // namespace

u8 Characters::ask(i64 code) const {
  const vector<u8> block = classify(code & ~255, (code | 255) + 1);
  for (i64 at = 0; at < 256; ++at) (*known)[(code & ~255) + at] = block.at(at) | IS_KNOWN;
  return (*known)[code];
}

vector<i64> doubtful_lines(In<u8> text, const Characters& characters) {
  vector<i64> doubtful;
  Text rest = text_of(text);
  for (i64 number = 0; !rest.empty(); ++number) {
    const Text line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(min(line.size() + 1, rest.size()));
    u8 is_odd = line.empty() || line.front() == ' ' || line.back() == ' ', is_plain = 1;
    for (i64 at = 1; at < len(line); ++at) {
      is_odd |= u8((line[at] == ' ') & (line[at - 1] == ' '));
      is_odd |= u8((line[at] == '>') & (line[at - 1] == 's'));
    }
    for (const char byte : line) is_plain &= u8(int8_t(byte) >= ' ');
    for (i64 at = 0, before = 0; at < len(line) && !is_odd && !is_plain;) {
      const auto [code, size] = decoded(line.substr(at));
      const u8 kind = characters[code];
      is_odd = kind + std::exchange(before, kind) > 1, at += size;
    }
    if (is_odd) doubtful.push_back(number);
  }
  return doubtful;
}

i64 WordTable::find(const Word& word) const {
  for (u64 at = word.hash;; ++at) {
    const Slot slot = slots[at & (slots.size() - 1)];
    if (!slot.number) return NONE;
    const bool fits =
        slot.start + word.size < byte_count() && spellings[slot.start + word.size] == ' ';
    if (fits && is_same(&spellings[slot.start], word.start, word.size)) return slot.number - 1;
  }
}

i64 WordTable::insert(const Word& word) {
  require(byte_count() + word.size < UINT32_MAX, "its words take over 4 GB");
  spellings.insert(spellings.end() - 8, word.start, word.start + word.size);
  spellings.insert(spellings.end() - 8, ' ');
  starts.push_back(len(spellings) - 8);
  const bool grows = 2 * size() > len(slots);
  if (grows) slots.assign(2 * slots.size(), {});
  // In their order, so that the commonest words are found at the first try.
  for (i64 number = grows ? 0 : size() - 1; number < size(); ++number) {
    u64 at = hash_of(&spellings[starts[number]], starts[number + 1] - starts[number] - 1);
    while (slots[at & (slots.size() - 1)].number) ++at;
    slots[at & (slots.size() - 1)] = {uint32_t(starts[number]), uint32_t(number + 1)};
  }
  return size() - 1;
}

i64 WordTable::find(Text word) const {
  std::array<u8, 32> room{};
  vector<u8> more(len(word) + 8 > len(room) ? len(word) : 0);
  u8* spare = more.empty() ? room.data() : more.data();
  std::ranges::copy(word, spare);
  return find({spare, len(word), hash_of(spare, len(word))});
}

i64 WordTable::add(Text word) {
  const i64 found = find(word);
  return found == NONE ? insert({reinterpret_cast<const u8*>(word.data()), len(word), 0}) : found;
}

void WordTable::for_words(In<u8> text, const std::function<void(In<Word>)>& visit) const {
  constexpr i64 AT_ONCE = 256;
  vector<u8> padded(17 + max<i64>(len(text), 0));
  u8* copy = &padded[1];
  std::ranges::copy(text, copy);
  copy[len(text)] = ' ';
  std::array<Word, AT_ONCE + 16> words;
  for (i64 at = 0, start = 0; at <= len(text);) {
    i64 count = 0;
    for (; at <= len(text) && count < AT_ONCE; at += 8) {
      for (u64 blanks = blanks_in(eight_bytes(&copy[at])); blanks; blanks &= blanks - 1) {
        const i64 end = at + std::countr_zero(blanks) / 8;
        words[count] = {&copy[start], end - start, 0};
        count += end > start;
        words[count] = {&copy[end], 1, 0};
        count += copy[end] == '\n', start = end + 1;
      }
    }
    for (Word& word : std::span(words.data(), count)) {
      prefetch(&slots[(word.hash = hash_of(word.start, word.size)) & (slots.size() - 1)]);
    }
    for (const Word& word : std::span(words.data(), count)) {
      prefetch(&spellings[slots[word.hash & (slots.size() - 1)].start]);
    }
    visit({words.data(), size_t(count)});
  }
}

vector<i32> WordTable::intern(In<u8> text) {
  vector<i32> numbers;
  for_words(text, [&](In<Word> words) {
    for (const Word& word : words) {
      const i64 found = find(word);
      numbers.push_back(i32(found == NONE ? insert(word) : found));
    }
  });
  return numbers;
}

vector<u8> WordTable::words_from(i64 number) const {
  return {spellings.begin() + starts.at(number), spellings.end() - 8};
}

Lexicon::Lexicon(In<u8> table, In<i32> table_ids, i64 end_id, In<i32> rows, In<float> log_probs)
    : rows(rows), log_probs(log_probs) {
  require(len(rows) == 0x10000);
  require_within(rows, 0, len(log_probs) / 256);
  add("\n"), ids.push_back(i32(end_id));
  Text rest = text_of(table);
  for (const i32 id : table_ids) {
    const size_t tab = rest.find('\t'), end = rest.find('\n');
    require(tab < end && end != Text::npos);
    if (id != NONE && add(rest.substr(0, tab)) == len(ids)) ids.push_back(id);
    rest.remove_prefix(end + 1);
  }
}

vector<i32> Lexicon::ids_of(In<u8> text) const {
  constexpr i64 LONGEST_SPELT = 100;
  const auto number = [&](const Word& word) {
    if (const i64 found = find(word); found != NONE) return ids[found];
    double log_prob = word.size > LONGEST_SPELT ? -std::log(256.0) * double(word.size + 1) : 0;
    for (i64 at = 0, pair = '\n' << 8 | '\n'; at <= word.size && word.size <= LONGEST_SPELT; ++at) {
      const i64 byte = at < word.size ? word.start[at] : '\n';
      log_prob += log_probs[i64{rows[pair]} << 8 | byte];
      pair = (pair & 255) << 8 | byte;
    }
    return std::bit_cast<i32>(-std::abs(float(log_prob)));
  };
  vector<i32> numbers;
  numbers.reserve(len(text) / 4 + 8);
  for_words(text, [&](In<Word> words) {
    for (const Word& word : words) numbers.push_back(number(word));
  });
  return numbers;
}

i64 Lexicon::id_of(Text word) const {
  const i64 found = word.find(' ') == Text::npos ? find(word) : NONE;
  return found > 0 ? ids[found] : NONE;
}

vector<u8> repeat_themselves(In<u8> text, In<i64> sizes) {
  constexpr i64 FEWEST_BYTES = 20, PROBES = 3;
  vector<u8> verdicts;
  // A slot's low bits say which record filled it, so the table is never cleared. Each record uses
  // as many as suit its own size, so that its verdict depends on no other.
  const auto slots = [](i64 size) { return std::bit_ceil(u64(min<i64>(8 * size, 0x4000))); };
  vector<u64> seen(slots(len(text)) + PROBES);
  for (const i64 size : sizes) {
    require(size >= 0 && size <= len(text));
    const i64 length = 8 * std::clamp<i64>(size / 64, 1, 4), runs = size - length;
    const auto record = uint32_t(verdicts.size() + 1);
    const u64 mask = slots(size) - 1;
    i64 fresh = size > FEWEST_BYTES ? 0 : size + 1;
    for (i64 at = 0; at < runs && 3 * fresh <= size; ++at) {
      u64 key = 0;
      for (i64 part = 0; part < length; part += 8)
        key = std::rotl(key, 23) ^ eight_bytes(&text[at + part]) * GOLDEN;
      const u64 hash = mixed(key), entry = hash << 32 | record;
      u64* slot = &seen[hash >> 48 & mask];
      for (i64 left = PROBES; left && uint32_t(*slot) == record && *slot != entry; --left) ++slot;
      fresh += std::exchange(*slot, entry) != entry;
    }
    verdicts.push_back(3 * fresh <= size);
    text = text.subspan(size);
  }
  return verdicts;
}

namespace {

constexpr i64 PIECE = 256, KEYS = 4;  // each piece of a line is looked up by so many hashes
constexpr i64 SLACK = 32;             // bytes on each side of the place that it is compared with
constexpr i64 LONG_LINE = 1 << 14;    // a longer one is judged in parts
constexpr u64 PLACE_MASK = (u64{1} << 44) - 1;

i64 end_of_part(In<u8> text, i64 start) {
  const i64 most = min(start + LONG_LINE, len(text) - 1);
  const void* newline = std::memchr(&text[start], '\n', most - start);
  i64 end = newline ? static_cast<const u8*>(newline) - text.data() : most;
  while (text[end] > ' ' && end < min(start + 2 * LONG_LINE, len(text) - 1)) ++end;
  return end;
}

// Notes a run's place. Returns how far back it came last, or 0.
i64 exchange_place(u64* bucket, u64 key, i64 place) {
  const u64 mark = key * GOLDEN & ~PLACE_MASK;
  u64* slot = std::find_if(bucket, bucket + KEYS - 1,
                           [&](u64 x) { return !x || (x & ~PLACE_MASK) == mark; });
  const u64 before = std::exchange(*slot, mark | place);
  return before && (before & ~PLACE_MASK) == mark ? place - i64(before & PLACE_MASK) : 0;
}

// How many bytes of the piece are in runs that the source has too.
i64 shared_bytes(In<u8> source, In<u8> piece, i64 length) {
  std::array<uint16_t, 2048> seen{};
  for_each_run(source, length, [&](i64, u64 hash) { seen[hash >> 53] = hash >> 36 | 1; });
  i64 shared = 0, until = 0;
  for_each_run(piece, length, [&](i64 at, u64 hash) {
    until = seen[hash >> 53] == uint16_t(hash >> 36 | 1) ? at + length : until;
    shared += at < until;
  });
  return shared + max<i64>(until - (len(piece) - length + 1), 0);
}

}  // namespace

std::tuple<vector<i64>, i64> near_copies(In<u8> text, i64 start, i64 stop, Out<u64> slots,
                                         In<i64> lengths, double copied_share) {
  require(start >= 0 && stop <= len(text) && len(slots) >= KEYS && len(lengths) == 3);
  require_within(lengths, 1, PIECE);
  struct Piece {
    i64 line, first, last;
    std::array<u64, KEYS> lowest;  // hashes, with their places in the lowest bits
  };
  const auto bucket_of = [&](u64 key) {
    return &slots[(key >> 8 & 0xFFFFFFFF) * (slots.size() / KEYS) >> 32 << 2];
  };
  vector<i64> found;
  while (start < stop) {
    vector<Piece> pieces;
    vector<i64> edges{start};
    for (; start < stop && len(pieces) < 64; edges.push_back(start)) {
      const i64 size = end_of_part(text, start) - start, count = size / PIECE + 1;
      for (i64 at = 0; at < count && size >= lengths[2]; ++at) {
        Piece piece{len(edges) - 1, start + size * at / count, start + size * (at + 1) / count, {}};
        piece.lowest.fill(UINT64_MAX);
        for_each_run(text.first(piece.last).subspan(piece.first), lengths[0],
                     [&](i64 place, u64 hash) {
                       u64& lowest = piece.lowest[hash >> 40 & (KEYS - 1)];
                       lowest = min<u64>(lowest, (hash & -PIECE) | place);
                     });
        for (const u64 key : piece.lowest) prefetch(bucket_of(key));
        pieces.push_back(piece);
      }
      start += size + 1;
    }
    vector<i64> copied(len(edges));
    for (const auto& [line, first, last, lowest] : pieces) {
      const i64 opening = edges[line], size = edges[line + 1] - opening;
      i64 most = 0, tried = 0;
      for (const u64 key : lowest) {
        const i64 shift = key == UINT64_MAX
                              ? 0
                              : exchange_place(bucket_of(key), key >> 8, first + i64(key % PIECE));
        if (shift <= size / 2 || std::abs(shift - tried) <= SLACK) continue;
        const i64 low = max<i64>(first - shift - SLACK, 0),
                  high = min(last - shift + SLACK, opening);
        const In<u8> source = text.subspan(low, max<i64>(high - low, 0));
        most = max(most, shared_bytes(source, text.first(last).subspan(first), lengths[1]));
        // A whole line's exact copy has rules of its own.
        const i64 from = opening - (tried = shift);
        if (from >= 0 && (!from || text[from - 1] == '\n') && text[opening + size - 1] == '\n' &&
            !std::memcmp(&text[from], &text[opening], size)) {
          copied[line] = INT32_MIN;
        }
      }
      copied[line] += most;
    }
    for (i64 line = 0; line + 1 < len(edges); ++line) {
      const auto size = double(edges[line + 1] - edges[line] - 1);
      if (copied[line] >= lengths[2] && double(copied[line]) >= copied_share * size) {
        found.insert(found.end(), {edges[line], edges[line + 1]});
      }
    }
  }
  return {std::move(found), start};
}

vector<u8> arpa_rows(In<i32> ngrams, In<double> log_probs, In<double> weights, In<u8> spellings,
                     In<i64> starts) {
  const i64 count = len(log_probs);
  require(len(weights) == count && std::ranges::is_sorted(starts));
  require_within(ngrams, 0, len(starts) - 1), require_within(starts, 0, len(spellings) + 1);
  vector<u8> text;
  const auto write = [&](double number) {  // to six places, and a tab
    const auto millionths = i64(std::llrint(std::fmin(std::abs(number), 99) * 1e6));
    if (number < 0 && millionths) text.push_back('-');
    for (i64 unit = !millionths             ? 1
                    : millionths < 10000000 ? 1000000
                                            : 10000000;
         unit; unit /= 10) {
      if (unit == 100000) text.push_back('.');
      text.push_back('0' + millionths / unit % 10);
    }
    text.push_back('\t');
  };
  for (i64 index = 0; index < count; ++index) {
    write(log_probs[index]);
    for (i64 at = index; at < len(ngrams); at += count) {
      text.insert(text.end(), spellings.begin() + starts[ngrams[at]],
                  spellings.begin() + starts[ngrams[at] + 1]);
    }
    if (!std::isnan(weights[index])) text.back() = '\t', write(weights[index]);
    text.back() = '\n';
  }
  return text;
}

}  // namespace NCE_ISA
