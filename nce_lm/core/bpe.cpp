#include "bpe.h"

#include <bit>
#include <numeric>

namespace NCE_ISA {
namespace {

constexpr Text SPACE = "▁";
constexpr i64 MOST_CACHED = 1 << 19, LONGEST_CACHED = 32;  // words, and bytes of one

u64 pair_of(i32 left, i32 right) { return u64(left) << 32 | uint32_t(right); }

// How often something occurs, and in which line if only one has it.
struct Occurrences {
  static constexpr i32 SEVERAL = -2;
  i64 count = 0;
  i32 line = NONE;

  void add(const Occurrences& more) {
    count += more.count;
    line = line == NONE || line == more.line ? more.line : SEVERAL;
  }

  // What only one line has counts once, however often that line repeats it.
  i64 weight() const { return line == SEVERAL ? count : min<i64>(count, 1); }
};

// A pair of tokens that might be merged. Its count can only have fallen since it was taken.
struct Candidate {
  i64 count;
  i32 left, right;
  vector<i32> places;
  bool operator<(const Candidate& other) const {
    return std::tie(count, other.left, other.right) < std::tie(other.count, left, right);
  }
};

// The distinct units lie end to end as symbols, with NONE between them. A pair arises only when the
// later of its tokens does, so its places are listed once, and checked when it comes up.
class Learner {
 public:
  Learner(const WordTable& units, In<Occurrences> of_units, i64 size, i64 least) : least(least) {
    WordTable characters;
    characters.add(SPACE);
    vector<Occurrences> of_characters{{INT64_MAX / 2, Occurrences::SEVERAL}};
    append(NONE, {});
    for (i64 unit = 0; unit < units.size(); ++unit) {
      const Occurrences weighted{of_units[unit].weight(), of_units[unit].line};
      for (Text rest = units[unit]; !rest.empty(); rest.remove_prefix(decoded(rest).second)) {
        const i64 character = characters.add(rest.substr(0, decoded(rest).second));
        append(character, weighted);
        of_characters.resize(characters.size());
        of_characters[character].add(weighted);
      }
      append(NONE, {});
    }
    vector<i32> ranked(len(of_characters));
    vector<i32> ids(len(of_characters), NONE);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, {},
                             [&](i32 character) { return -of_characters[character].weight(); });
    for (const i32 character : ranked) {  // a quarter is kept for merges
      if (of_characters[character].weight() < least || 4 * len(tokens) >= 3 * size) break;
      ids[character] = i32(len(tokens)), tokens.emplace_back(characters[character]);
    }
    vector<vector<i32>> places(len(tokens));
    for (Symbol& symbol : symbols) {
      if (symbol.token != NONE) symbol.token = ids[symbol.token];
      if (symbol.token != NONE) places[symbol.token].push_back(i32(&symbol - symbols.data()));
    }
    for (const vector<i32>& own : places) offer(own, false);
  }

  // Makes the commonest pair a token. Returns its two parts, or NONE.
  std::pair<i32, i32> merge() {
    while (!heap.empty()) {
      std::pop_heap(heap.begin(), heap.end());
      Candidate best = std::move(heap.back());
      heap.pop_back();
      const auto is_gone = [&](i32 at) {
        return symbols[at].token != best.left || symbols[symbols[at].after].token != best.right;
      };
      const i64 before = best.count;
      std::erase_if(best.places, is_gone), recount(best);
      if (best.count < before && (best.count < least || (!heap.empty() && best < heap[0]))) {
        push(std::move(best));
        continue;
      }
      vector<i32> merged;
      for (const i32 at : best.places) {
        if (is_gone(at)) continue;  // as the second aa of aaa is
        Symbol& second = symbols[symbols[at].after];
        symbols[at].token = i32(len(tokens)), symbols[at].after = second.after;
        second.token = NONE, symbols[second.after].before = at, merged.push_back(at);
      }
      tokens.push_back(tokens[best.left] + tokens[best.right]);
      offer(merged, false), offer(merged, true);
      return {best.left, best.right};
    }
    return {NONE, NONE};
  }

  vector<std::string> tokens;

 private:
  void append(i64 token, const Occurrences& of_unit) {
    const auto place = i32(len(symbols));
    symbols.push_back({i32(token), place - 1, place + 1, i32(of_unit.count), of_unit.line});
  }

  // The pairs that a token's places start or, if it `is_second`, end.
  void offer(In<i32> places, bool is_second) {
    vector<i32> neighbours;
    by_neighbour.resize(tokens.size());
    for (const i32 at : places) {
      const i32 other = is_second ? symbols[at].before : symbols[at].after;
      const i32 token = symbols[other].token;
      if (token == NONE || (is_second && token == symbols[at].token)) continue;
      if (by_neighbour[token].empty()) neighbours.push_back(token);
      by_neighbour[token].push_back(min(at, other));
    }
    for (const i32 token : neighbours) {
      const Symbol& first = symbols[by_neighbour[token][0]];
      Candidate candidate{0, first.token, symbols[first.after].token, by_neighbour[token]};
      by_neighbour[token].clear(), recount(candidate), push(std::move(candidate));
    }
  }

  void recount(Candidate& candidate) const {
    Occurrences total;
    for (const i32 at : candidate.places) total.add({symbols[at].count, symbols[at].line});
    candidate.count = total.weight();
  }

  void push(Candidate&& candidate) {
    if (candidate.count < least) return;
    heap.push_back(std::move(candidate)), std::push_heap(heap.begin(), heap.end());
  }

  struct Symbol {
    i32 token, before, after;
    i32 count, line;  // of its unit
  };
  vector<Symbol> symbols;
  vector<Candidate> heap;
  vector<vector<i32>> by_neighbour;
  i64 least;
};

}  // namespace

i64 Units::size_of_first(Text word, bool has_space) const {
  for (const Text contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (has_contractions && !has_space && word.starts_with(contraction)) return len(contraction);
  }
  auto [code, size] = decoded(word);
  const u8 kind = classes[code] & -classes[code];
  for (i64 left = kind == 2 ? longest_number : longest; --left && size < len(word);) {
    const auto [next, more] = decoded(word.substr(size));
    if (!(classes[next] & kind)) break;
    size += more;
  }
  return size;
}

Bpe::Bpe(const Units& units, In<u8> names, In<u8> pairs, In<i32> byte_ids, bool by_bytes,
         bool opens_with_space)
    : units(units), byte_ids(byte_ids.begin(), byte_ids.end()), opens_with_space(opens_with_space) {
  require(len(byte_ids) == 256), tokens.intern(names);
  const i64 size = tokens.size();
  const vector<i32> parts = tokens.intern(pairs);
  require_within(byte_ids, 0, size), require(tokens.size() == size && len(parts) % 2 == 0);
  for (i32 token = 0; token < size && !by_bytes; ++token) {
    const auto [code, length] = decoded(tokens[token]);
    if (length < len(tokens[token])) continue;
    alphabet.resize(max(code + 1, len(alphabet)), NONE), alphabet[code] = token;
  }
  merges.resize(std::bit_ceil(parts.size() + 1));
  for (i64 rank = 0; rank < len(parts) / 2; ++rank) {
    const i32 left = parts[2 * rank], right = parts[2 * rank + 1];
    const i64 token = tokens.find(std::string(tokens[left]).append(tokens[right]));
    require(token != NONE);
    merges[slot_of(left, right)] = {pair_of(left, right), uint32_t(rank), i32(token)};
  }
}

u64 Bpe::slot_of(i32 left, i32 right) const {
  const u64 pair = pair_of(left, right), mask = merges.size() - 1;
  u64 at = (pair ^ pair >> 29) * GOLDEN >> 32 & mask;
  while (merges[at].pair != pair && merges[at].pair != UINT64_MAX) at = (at + 1) & mask;
  return at;
}

vector<i32> Encoder::encode(In<u8> text) {
  vector<i32> ids;
  vector<i64> numbers;
  ids.reserve(len(text) / 3 + 8);
  cache.for_words(text, [&](In<WordTable::Word> words) {
    if (cache.size() + len(words) > MOST_CACHED) cache = {}, cached_ids = {}, cached_starts = {0};
    numbers.clear();
    for (const auto& word : words) {
      const bool has_space = bpe.opens_with_space || word.start[-1] == ' ';
      i64 number = has_space ? cache.find(word) : NONE;
      if (number == NONE && has_space && word.size <= LONGEST_CACHED) {
        number = cache.insert(word), encode_word(word, true, cached_ids);
        cached_starts.push_back(i32(len(cached_ids)));
      }
      numbers.push_back(number), prefetch(&cached_starts[max<i64>(number, 0)]);
    }
    if (std::ranges::count(numbers, NONE) == 0) return recall_all(numbers, ids);
    for (i64 at = 0; at < len(words); ++at) {
      numbers[at] == NONE
          ? encode_word(words[at], bpe.opens_with_space || words[at].start[-1] == ' ', ids)
          : recall(numbers[at], ids);
    }
  });
  return ids;
}

// Four ids at a time, whether the word has them or not, since a branch on that would often miss.
void Encoder::recall_all(In<i64> numbers, vector<i32>& ids) {
  if (cached_ids.capacity() < cached_ids.size() + 4) cached_ids.reserve(2 * cached_ids.size() + 4);
  i64 end = len(ids), total = end;
  for (const i64 number : numbers) {
    prefetch(cached_ids.data() + cached_starts[number]);
    total += cached_starts[number + 1] - cached_starts[number];
  }
  ids.resize(total + 4);
  for (const i64 number : numbers) {
    const i64 first = cached_starts[number], count = cached_starts[number + 1] - first;
    for (i64 at = 0; at < count; at += 4) std::memcpy(&ids[end + at], &cached_ids[first + at], 16);
    end += count;
  }
  ids.resize(total);
}

void Encoder::encode_word(Text word, bool has_space, vector<i32>& ids) {
  if (word == "\n") return ids.push_back(i32(bpe.tokens.size()));
  const auto append = [&](i64 token) {
    symbols.push_back({i32(token), i32(len(symbols) - 1), i32(len(symbols) + 1), 0});
  };
  for (; !word.empty(); has_space = false) {
    Text unit = word.substr(0, bpe.units.size_of_first(word, has_space));
    word.remove_prefix(unit.size()), symbols.clear();
    // Most new words are a known one with punctuation after it.
    if (const i64 known = has_space && !word.empty() ? cache.find(unit) : NONE; known != NONE) {
      recall(known, ids);
      continue;
    }
    if (has_space) append(bpe.byte_ids[' ']);
    while (!unit.empty()) {
      const auto [code, size] = decoded(unit);
      const bool is_token = code < len(bpe.alphabet) && bpe.alphabet[code] != NONE;
      for (const char byte : unit.substr(0, is_token ? 1 : size))
        append(is_token ? bpe.alphabet[code] : bpe.byte_ids[u8(byte)]);
      unit.remove_prefix(size);
    }
    merge(ids);
  }
}

// Always the earliest merge, and the leftmost of equal ones. A tournament tree finds it.
void Encoder::merge(vector<i32>& ids) {
  const i64 count = len(symbols);
  const auto key_of = [&](i64 at) {
    Symbol& own = symbols[at];
    if (own.after == count) return UINT64_MAX;
    const Bpe::Merge& found = bpe.merges[bpe.slot_of(own.token, symbols[own.after].token)];
    own.merged = found.token;
    return u64(found.rank) << 32 | u64(at);
  };
  const auto set = [&](i64 at, u64 key) {
    for (at += count; at; at /= 2) tree[at] = key, key = min(key, tree[at ^ 1]);
  };
  if (count == 1) return ids.push_back(symbols[0].token);
  tree.resize(2 * count);
  for (i64 at = 0; at < count; ++at) tree[count + at] = key_of(at);
  for (i64 at = count - 1; at; --at) tree[at] = min(tree[2 * at], tree[2 * at + 1]);
  while (tree[1] >> 32 != UINT32_MAX) {
    const i64 at = uint32_t(tree[1]);
    Symbol& own = symbols[at];
    const i64 gone = std::exchange(own.after, symbols[own.after].after);
    own.token = own.merged;
    if (own.after < count) symbols[own.after].before = i32(at);
    if (own.before != NONE) set(own.before, key_of(own.before));
    set(at, key_of(at)), set(gone, UINT64_MAX);
  }
  for (i64 at = 0; at < count; at = symbols[at].after) ids.push_back(symbols[at].token);
}

std::tuple<vector<u8>, vector<u8>> learn_bpe(const Units& units, In<u8> text, i64 size, i64 least) {
  require(len(text) < 1 << 28 && size > 0 && least > 0);
  WordTable words, distinct;
  const vector<i32> numbers = words.intern(text);
  vector<Occurrences> of_words(words.size());
  const i64 line_end = words.find("\n");
  i32 line = 0;
  for (const i32 number : numbers) {
    of_words[number].add({1, line});
    if (number == line_end) ++line;
  }
  vector<Occurrences> of_units;
  for (i64 number = 0; number < words.size(); ++number) {
    if (number % 0x10000 == 0xFFFF) check_signals();
    Text word = words[number], space = SPACE;
    for (i64 length = 0; !word.empty() && word != "\n"; word.remove_prefix(length), space = {}) {
      length = units.size_of_first(word, !space.empty());
      const i64 unit = distinct.add(std::string(space).append(word.substr(0, length)));
      of_units.resize(distinct.size());
      of_units[unit].add(of_words[number]);
    }
  }
  Learner learner(distinct, of_units, size, least);
  vector<u8> tokens, merges;
  const auto write = [&](i64 token, vector<u8>& to) {
    to.insert(to.end(), learner.tokens[token].begin(), learner.tokens[token].end());
    to.push_back(' ');
  };
  while (len(learner.tokens) < size) {
    if (len(learner.tokens) % 16 == 0) check_signals();
    const auto [left, right] = learner.merge();
    if (left == NONE) break;
    write(left, merges), write(right, merges);
  }
  for (i64 token = 0; token < len(learner.tokens); ++token) write(token, tokens);
  return {std::move(tokens), std::move(merges)};
}

}  // namespace NCE_ISA
