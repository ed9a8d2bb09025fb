#include "dictionary.h"

#include <cmath>

namespace NCE_ISA {
namespace {

enum Kind : u8 { SPACE, LETTER, ALONE, IGNORED };  // of a character, above its lower case
constexpr i64 CODE = 0xFFFFFF;
constexpr Text LABEL = "__label__", END = "</s>";
constexpr uint32_t FNV_BASIS = 2166136261;

u64 with(u64 hash, u64 code) { return (std::rotl(hash, 29) ^ code) * GOLDEN; }
uint32_t fnv(uint32_t hash, char byte) { return (hash ^ uint32_t(int8_t(byte))) * 16777619; }
bool is_blank(char byte) { return byte == ' ' || u8(byte - '\t') < 5 || !byte; }

}  // namespace

Dictionary::Dictionary(In<i32> characters, In<u8> listed, In<i32> kept, bool is_whole, i64 buckets,
                       i64 shortest, i64 longest, i64 word_ngrams)
    : characters(characters),
      buckets(buckets),
      shortest(shortest),
      longest(buckets ? longest : 0),
      word_ngrams(buckets ? word_ngrams : 1) {
  require(characters.empty() || (buckets == BUCKETS && len(characters) >= 128));
  require(buckets >= 0 && longest <= 100 && word_ngrams > 0 && word_ngrams <= 100);
  for (Text rest = text_of(listed); !rest.empty();) {
    const size_t end = min(rest.find('\n'), rest.size() - 1);
    const i64 number = words.size();
    require(end && words.add(rest.substr(0, end)) == number, "a word is empty or comes twice");
    rest.remove_prefix(end + 1);
  }
  rows = words.size() + (is_whole ? buckets : len(kept));
  require(words.size() + buckets <= INT32_MAX);
  require_within(kept, 0, buckets);
  cells.resize(is_whole ? 0 : buckets / 32 + 1);
  for (i64 at = 0; at < len(kept) && !is_whole; ++at) {
    require(!at || kept[at - 1] < kept[at]);
    u64& cell = cells[kept[at] >> 5];
    cell |= (cell ? 0 : u64(words.size() + at) << 32) | u64{1} << (kept[at] & 31);
  }
}

// Its code, its size, and its cell.
inline std::array<i64, 3> Dictionary::character(Text text, i64 at) const {
  if (u8(text[at]) < 128) return {text[at], 1, characters[text[at]]};
  const auto [code, size] = decoded(text.substr(at));
  return {code, size, code < len(characters) ? characters[code] : code | ALONE << 24};
}

void Dictionary::Reader::begin(Text whole) {
  text = whole, place = length = features = 0, mark += uint32_t(GOLDEN >> 32), last = 1,
  latest.clear();
}

bool Dictionary::Reader::next() {
  if (place > len(text)) return false;
  dictionary.characters.empty() ? next_of_fasttext() : next_of_ours();
  rows = rows.first(resolve({buckets.data(), rows.size()}));
  if (dictionary.characters.empty()) features += len(rows);
  return true;
}

// Ours would have a length of 1 if the rows were at right angles. fastText's is their mean.
float Dictionary::Reader::scale(float of_words) const {
  const float all = float(features) + of_words;
  return dictionary.characters.empty() ? 1 / max(all, 1.0F) : 1 / std::sqrt(1 + all);
}

float Dictionary::Reader::rows_of(const Word& word, vector<i32>& own) const {
  own.clear();
  if (dictionary.characters.empty()) return spell_as_fasttext(word.spelling, own);
  const float count = spell(word, own);
  return own.resize(resolve(own)), count;
}

// The buckets become their rows, or go. Returns how many are left.
i64 Dictionary::Reader::resolve(Out<i32> some) const {
  const u64* cells = dictionary.cells.data();
  if (dictionary.cells.empty()) {
    for (i32& bucket : some) bucket += i32(dictionary.words.size());
    return len(some);
  }
  i64 left = 0;
  for (const i32 bucket : some) prefetch(&cells[bucket >> 5]);
  for (const i32 bucket : some) {
    const u64 cell = cells[bucket >> 5], bit = u64{1} << (bucket & 31);
    some[left] = i32(cell >> 32) + std::popcount(cell & (bit - 1)), left += (cell & bit) != 0;
  }
  return left;
}

// Nothing branches on whether a term is new, since no processor could predict that.
void Dictionary::Reader::next_of_ours() {
  const Text text = this->text;
  const bool has_pairs = dictionary.word_ngrams > 1;
  const auto is_new = [seen = seen.data(), mark = mark](u64 hash) {  // as far as it remembers
    const uint32_t marked = uint32_t(hash >> 19) ^ mark;
    return std::exchange(seen[hash >> 51], marked) != marked;
  };
  i64 at = place, found = 0, count = 0;
  for (const i64 stop = min(at + PIECE, len(text)); at < stop;) {
    const i64 start = at;
    if (text[at] == '_' && (!at || is_blank(text[at - 1])) && text.substr(at).starts_with(LABEL)) {
      while (at < len(text) && !is_blank(text[at])) ++at;
      continue;
    }
    u64 hash = 0, cased = 0;
    while (at < len(text)) {
      const auto [code, size, cell] = dictionary.character(text, at);
      if (cell >> 24 == LETTER && at - start < PIECE) {
        hash = with(hash, cell & CODE), cased = with(cased, code), at += size;
        continue;
      }
      const bool stands_alone = (cell >> 24 == ALONE) & !hash;
      const u64 own = with(0, cell & CODE) & -u64{stands_alone};
      hash |= own, cased |= own,
          at += size & -i64{stands_alone | (cell >> 24 == SPACE) | (cell >> 24 == IGNORED)};
      if (cell >> 24 != IGNORED) break;
    }
    if (!hash) continue;
    const u64 pair = with(std::exchange(last, hash), hash);
    buckets[count] = i32(BUCKETS / 4 + (pair >> 42)), count += has_pairs && is_new(pair);
    own_words[found] = {hash, {&text[start], size_t(at - start)}}, found += is_new(hash);
    buckets[count] = i32(cased >> 42), count += is_new(cased), ++length;
  }
  features += found + count, place = at + (at == len(text));
  buckets[count] = i32(with(1, std::bit_width(u64(length * length))) >> 42);  // roughly
  words = {own_words.data(), size_t(found)},
  rows = {buckets.data(), size_t(count + (at == len(text)))};
}

// An n-gram counts as an eighth of a term.
float Dictionary::Reader::spell(const Word& word, vector<i32>& to) const {
  const i64 shortest = dictionary.shortest, longest = dictionary.longest, before = len(to) + 1;
  to.push_back(i32(i64(word.hash >> 42)));
  std::array<i32, PIECE + 3> codes;
  i64 count = 0;
  codes[count++] = '<';
  for (i64 at = 0; at < len(word.spelling) && longest;) {
    const auto [code, size, cell] = dictionary.character(word.spelling, at);
    codes[count] = cell & CODE, count += cell >> 24 == LETTER, at += size;
  }
  if (count > 1) codes[count++] = '>';
  for (i64 first = 0; first + 1 < count; ++first) {
    u64 ngram = 0;
    for (i64 size = 1; size <= min(longest, count - first); ++size) {
      ngram = with(ngram, codes[first + size - 1]);
      if (size >= shortest) to.push_back(i32(BUCKETS / 2 + i64(ngram >> 41)));
    }
  }
  return float(len(to) - before) / 8;
}

// The end of a text is a word too, and that word ends a text.
void Dictionary::Reader::next_of_fasttext() {
  size_t found = 0, count = 0;
  for (const i64 stop = place + PIECE; place < stop && place <= len(text);) {
    while (place < len(text) && is_blank(text[place])) ++place;
    const i64 start = place;
    while (place < len(text) && !is_blank(text[place])) ++place;
    const Text word = place > start ? text.substr(start, place - start) : END;
    if (word == END) place = len(text) + 1;
    if (word.starts_with(LABEL)) continue;
    uint32_t hash = FNV_BASIS;
    u64 key = 1;
    for (const char byte : word) hash = fnv(hash, byte), key = with(key, u8(byte));
    own_words[found++] = {key, word};
    if (dictionary.word_ngrams < 2) continue;
    const auto own = u64(i64(i32(hash)));  // fastText keeps it signed
    for (u64& ngram : latest)
      buckets[count++] = i32((ngram = ngram * 116049371 + own) % dictionary.buckets);
    latest.push_back(own);
    if (len(latest) == dictionary.word_ngrams) latest.erase(latest.begin());
  }
  words = {own_words.data(), found}, rows = {buckets.data(), count};
}

float Dictionary::Reader::spell_as_fasttext(Text word, vector<i32>& to) const {
  const i64 shortest = dictionary.shortest, longest = word == END ? 0 : dictionary.longest;
  const std::string spelling = longest ? '<' + std::string(word) + '>' : "";
  const char *start = spelling.data(), *end = start + spelling.size();
  for (const char* first = start; first < end; ++first) {
    uint32_t hash = FNV_BASIS;
    const char* at = (*first & 0xC0) == 0x80 ? end : first;
    for (i64 size = 1; size <= longest && at < end; ++size) {
      do hash = fnv(hash, *at++);
      while ((*at & 0xC0) == 0x80);
      if (size >= shortest && (size > 1 || (first > start && at < end)))
        to.push_back(i32(hash % uint32_t(dictionary.buckets)));
    }
  }
  to.resize(resolve(to));
  if (const i64 row = dictionary.words.find(word); row != NONE) to.push_back(i32(row));
  return float(len(to));
}

}  // namespace NCE_ISA
