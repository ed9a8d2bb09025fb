#include "scorer.h"

#include <bit>
#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 PANEL = 64;  // tokens and words of a block of scores
enum Figure : u8 { SCORE, LOG_Z, PEAK, RELIANCE, SHARES, FIGURES };
enum OfPart : u8 { LOGIT, PRESENCE, CHANCE, OF_PART };

// ln Z over an output layer of that size, for at most a panel of hidden vectors.
void log_sums(float* out, const Weights& words, i64 size, View hidden, i64 count, View terms,
              bool in_int8) {
  alignas(64) std::array<float, PANEL> peaks;
  words.apply(terms, hidden, count, in_int8);
  fill(peaks.data(), count), fill(out, count, 1);
  for (i64 row = 0; row < count; ++row) {
    Floats most = load(terms[row]);
    for (i64 at = LANES; at < size; at += LANES) most = at_least(most, load(terms[row] + at));
    peaks[row] = highest(most);
  }
  for (i64 row = 0; row < count; ++row) {
    Floats sums{};
    for (i64 at = 0; at < size; at += LANES) sums += exp(load(terms[row] + at) - peaks[row]);
    out[row] = sum(sums);
  }
  for (i64 at = 0; at < count; at += LANES) store(out + at, load(&peaks[at]) + log(load(out + at)));
}

}  // namespace

Model::Model(const Weight& weight, const Table& input, Table output, const Trie* trie, i64 size,
             i64 dim, i64 layers, i64 span, i64 end_id, i64 unk_id)
    : network(weight, input, size, dim, layers, span),
      output(std::move(output)),
      trie(trie),
      log_unigram(weight("log_unigram", size)),
      gamma(weight("gamma", 1)[0]),
      size(size),
      order(trie ? trie->order() : 0),
      end_id(end_id),
      unk_id(unk_id) {
  require(min(end_id, unk_id) >= 0 && max(end_id, unk_id) < size);
  if (!order) return;
  require(trie->levels[0].size == size && trie->end_id == end_id);
  const i64 inputs = 3 * (order - 1), parts = 2 * order - 1;
  sharpness = weight("gate.sharpness", 1)[0];
  gate_of_hidden = linear(weight("gate.of_hidden.weight", GATE_WIDTH * dim),
                          weight("gate.of_counts.bias", GATE_WIDTH), dim, GATE_WIDTH);
  gate_of_hidden.quantise();
  gate_of_counts =
      linear(weight("gate.of_counts.weight", GATE_WIDTH * inputs), {}, inputs, GATE_WIDTH);
  gate_output =
      linear(weight("gate.output.weight", parts * GATE_WIDTH), {}, GATE_WIDTH, parts, sharpness);
  const In<float> shifts = weight("gate.corrections", order * parts),
                  bias = weight("gate.output.bias", parts);
  uncorrected_gate_output =
      linear(weight("gate.output.weight", parts * GATE_WIDTH), bias, GATE_WIDTH, parts);
  corrections = Matrix(order, parts);
  for (i64 at = 0; at < order * parts; ++at)
    corrections[at / parts][at % parts] = shifts[at] + sharpness * bias[at % parts];
}

Weights Model::output_layer() const {
  Weights words(network.dim, size);
  Buffer row(network.width);
  for (i64 word = 0; word < padded(size); ++word) {
    if (word < size) output.write(word, row.data());
    for (i64 at = 0; at < network.dim; ++at) words.at(at, word) = row[at];
    words.bias(word) = word < size ? log_unigram[word] - gamma : -1e30F;
  }
  return words;
}

Normaliser::Normaliser(const Model& model, In<float> head_vectors, In<float> head_offsets,
                       In<float> shortlist, float constant, bool spells, bool in_int8)
    : model(model),
      head_size(len(head_offsets)),
      shortlist(shortlist),
      constant(constant),
      spells(spells),
      in_int8(in_int8) {
  require(len(head_vectors) == head_size * model.network.dim && head_size <= 1 << 16);
  require(shortlist.empty() || len(shortlist) == model.size);
  head = output_layer(head_vectors, head_offsets, model.network.dim);
  // In int8, a narrow head can move a perplexity by over 0.5%.
  if (model.network.dim > 64) head.quantise();
  for (i32 word = 0; word < model.size && !head_size && std::isnan(constant); ++word) {
    const float factor = shortlist.empty() ? 1 : shortlist[word];
    if (factor == 0) continue;
    listed.push_back(word);
    offsets.push_back(model.log_unigram[word] - model.gamma + std::log(factor));
  }
}

Scorer::Scorer(const Normaliser& normaliser)
    : latest_words(std::max({normaliser.model.order - 1, normaliser.model.network.span, i64{1}})),
      normaliser(normaliser),
      model(normaliser.model),
      room(model.network, normaliser.in_int8),
      words(latest_words + 1 + SPAN),
      starts(len(words)),
      own_found((MAX_ORDER + CHUNK) * model.order),
      terms(PANEL, max(normaliser.head_size, PANEL)),
      columns(Matrix::skewed(model.network.width + 1, CHUNK)),
      block(PANEL, model.network.dim + 1),
      features(Matrix::skewed(3 * MAX_ORDER, CHUNK)),
      by_part(Matrix::skewed(OF_PART * LINE, CHUNK)),
      inner(CHUNK, GATE_WIDTH),
      logits(CHUNK, LINE),
      figures(FIGURES, CHUNK) {}

// As the model sees them. A line ends just before the text.
Chunk Scorer::take(In<i32> ids, i64 first, i64 count, i64 history) {
  const i64 lead = latest_words + 1;
  for (i64 at = 0; at < lead + count; ++at) {
    const i64 place = first - lead + at, id = place < 0 ? model.end_id : ids[place];
    require(id < model.size, "an id is out of range");
    words[at] = i32(id < 0 ? model.unk_id : id);
    starts[at] = history < 0 ? at && words[at - 1] == model.end_id : place == history;
  }
  return {&words[lead], &starts[lead], count};
}

void Scorer::score(In<i32> ids, i64 first, i64 history, bool continues, In<i64> found,
                   const Results& results) {
  const i64 last = first + len(results.log_probs), lengths = max<i64>(model.order - 1, 0),
            dim = model.network.dim;
  const bool mixes = lengths && results.hidden.empty();
  require(first >= 0 && last <= len(ids) && history <= first);
  for (const i64 size : {len(results.log_zs), len(results.reliances), len(results.longest),
                         (len(results.hidden) + dim - 1) / dim}) {
    require(!size || size == last - first);
  }
  require(len(results.hidden) % dim == 0);
  require(found.empty() || found.size_bytes() == (last - first) * lengths * sizeof(Matches));
  // It catches up with the part of the history that others have scored.
  i64 origin = first;
  while (model.network.layers && origin > (continues ? done : 0) &&
         (history < 0 ? ids[origin - 1] != model.end_id : origin > history))
    --origin;
  for (; origin < first; origin += SPAN)
    model.network.read(take(ids, origin, min(first - origin, SPAN), history), room);
  Chunk span{};
  for (i64 at = 0; first + at < last; at += CHUNK) {
    if (at % SPAN == 0)
      model.network.read(span = take(ids, first + at, min(last - first - at, SPAN), history), room);
    const Chunk chunk = span.from(at % SPAN);
    hidden = room.hidden.from(at % SPAN);
    for (const i32 word : In<i32>(chunk.words, chunk.count))
      model.output.prefetch_word(word), prefetch(&model.log_unigram[word]);
    const Matches* counts = !mixes ? nullptr
                            : found.empty()
                                ? look_up(chunk)
                                : reinterpret_cast<const Matches*>(found.data()) + at * lengths;
    predict(chunk, counts);
    for (i64 token = 0; token < chunk.count; ++token) {
      results.log_probs[at + token] = log_prob(token, ids[first + at + token]);
      if (!results.log_zs.empty()) results.log_zs[at + token] = figures[LOG_Z][token];
      if (!results.reliances.empty()) results.reliances[at + token] = figures[RELIANCE][token];
      if (!results.longest.empty())
        results.longest[at + token] =
            mixes ? i32(min<i64>(counts[(token + 1) * lengths - 1].times, 2)) : 0;
      if (!results.hidden.empty())
        std::copy_n(hidden[token], dim, &results.hidden[(at + token) * dim]);
    }
  }
  done = last;
}

double Scorer::log_prob(i64 token, i32 id) const {
  constexpr double GRID =
      0x1.8p20;  // rounds to 32 binary places, so that sums are the same in any order
  const double spelling = normaliser.spells && id < 0 ? std::bit_cast<float>(id) : 0;
  return figures[SCORE][token] + spelling + GRID - GRID;
}

// The first token is led in by its own context.
const Matches* Scorer::look_up(const Chunk& chunk) {
  const i64 lengths = model.order - 1;
  i64 lead = 0;
  while (lead < lengths - 1 && chunk.words[-lead - 1] != model.end_id) ++lead;
  std::fill_n(own_found.begin(), lengths, Matches{0, 0, 0, 0, 0, NONE, NONE});
  model.trie->look_up(chunk.words - lead, lead + chunk.count, &own_found[lengths]);
  return &own_found[(lead + 1) * lengths];
}

void Scorer::predict(const Chunk& chunk, const Matches* found) {
  const i64 count = chunk.count;
  for (i64 token = 0; token < count; ++token)
    model.output.write(chunk.words[token], room.vectors[token]);
  for (i64 token = 0; token < count; ++token) {
    const float offset = model.log_unigram[chunk.words[token]] - model.gamma;
    figures[SCORE][token] = offset + dot(hidden[token], room.vectors[token], model.network.width);
  }
  if (normaliser.head_size) {
    normalise_by_head(count);
  } else {
    std::isnan(normaliser.constant) ? normalise_by_words(chunk)
                                    : fill(figures[LOG_Z], count, normaliser.constant);
  }
  add(figures[SCORE], figures[LOG_Z], count, -1);
  found ? mix(found, count) : fill(figures[RELIANCE], count, 1);
}

void Scorer::normalise_by_head(i64 count) {
  for (i64 first = 0; first < count; first += PANEL) {
    log_sums(figures[LOG_Z] + first, normaliser.head, normaliser.head_size, hidden.from(first),
             min(count - first, PANEL), terms, normaliser.in_int8);
  }
  for (i64 at = 0; at < count; at += LANES) {  // like the true Z, it has at least the target's term
    store(figures[LOG_Z] + at, at_least(load(figures[LOG_Z] + at), load(figures[SCORE] + at)));
  }
}

// Here a lane is a token. Meanwhile the row of ln Z holds sums, scaled down by e to the peaks.
void Scorer::normalise_by_words(const Chunk& chunk) {
  const i64 count = chunk.count, dim = model.network.dim, size = len(normaliser.listed);
  float *sums = figures[LOG_Z], *peaks = figures[PEAK];
  transpose(columns, hidden, count, dim);
  fill(columns[dim], count, 1), fill(sums, count), copy(peaks, figures[SCORE], count);
  // The rare words come first, or rounding would lose them.
  for (i64 start = (size - 1) & -PANEL; start >= 0; start -= PANEL) {
    const i64 rows = min(size - start, PANEL);
    for (i64 row = 0; row < rows; ++row) {
      model.output.write(normaliser.listed[start + row], block[row]);
      block[row][dim] = normaliser.offsets[start + row];
    }
    for (i64 first = 0; first < count; first += PANEL) {
      const i64 tokens = min(count - first, PANEL);
      matmul(terms, {}, block, columns.from(0, first), rows, dim + 1, tokens);
      for (i64 at = 0; at < tokens; at += LANES) {
        const Floats earlier = load(peaks + first + at);
        Floats peak = earlier, added{};
        for (i64 row = 0; row < rows; ++row) peak = at_least(peak, load(terms[row] + at));
        for (i64 row = 0; row < rows; ++row) added += exp(load(terms[row] + at) - peak);
        store(sums + first + at, load(sums + first + at) * exp(earlier - peak) + added);
        store(peaks + first + at, peak);
      }
    }
  }
  const In<float> shortlist = normaliser.shortlist;
  for (i64 token = 0; token < count; ++token)
    figures[SHARES][token] = shortlist.empty() ? 1 : shortlist[chunk.words[token]];
  for (i64 at = 0; at < count;
       at += LANES) {  // a listed target is there with its weight, and should be just once
    const Floats target = exp(load(figures[SCORE] + at) - load(peaks + at));
    const Floats others = at_least(load(sums + at) - load(figures[SHARES] + at) * target, 0);
    store(sums + at, load(peaks + at) + log(target + others));
  }
}

// Leaves each part's logit, prior and chance of the token in `by_part`. Here a lane is a token.
void Scorer::run_gate(const Matches* found, i64 count, bool is_corrected) {
  const float sharpness = is_corrected ? model.sharpness : 1;
  const i64 lengths = model.order - 1, parts = 2 * lengths + 1;
  const View presences = by_part.from(PRESENCE * LINE), chances = by_part.from(CHANCE * LINE);
  for (i64 token = 0; token < count; ++token) {
    i64 matched = 0;
    for (i64 at = 0; at < lengths; ++at) {
      const Matches& own = found[token * lengths + at];
      presences[1 + at][token] = float(own.total - own.kinds);
      presences[1 + lengths + at][token] = float(own.kinds);
      chances[1 + at][token] = float(own.times), features[at][token] = float(own.pruned);
      matched += own.kinds + own.pruned > 0;
    }
    copy(logits[token], model.corrections[matched], parts);
  }
  for (i64 at = 0; at < count; at += LANES) {
    for (i64 level = 0, first = 1, second = 1 + lengths; level < lengths;
         ++level, ++first, ++second) {
      const Floats repeats = load(presences[first] + at), kept = load(presences[second] + at);
      const Floats times = load(chances[first] + at), kinds = kept + load(features[level] + at);
      store(features[level] + at, 0.25F * log(1 + kinds + repeats));
      store(features[lengths + level] + at, 0.25F * log(1 + kinds));
      store(features[2 * lengths + level] + at, kinds / at_least(kinds + repeats, 1));
      store(presences[first] + at, if_positive(repeats, Floats{}, splat(SHUT)));
      store(presences[second] + at,
            if_positive(kept, sharpness * log(kept / at_least(kinds, 1)), splat(SHUT)));
      store(chances[first] + at, at_least(times - 1, 0) / at_least(repeats, 1));
      store(chances[second] + at, if_positive(times, 1 / at_least(kept, 1)));
    }
  }
  model.gate_of_hidden.apply(inner, hidden, count, normaliser.in_int8);
  model.gate_of_counts.add_to(inner, inner, features.transposed(), count);
  for (float* at = inner[0]; at < inner[count]; at += LANES) store(at, at_least(load(at), 0));
  if (is_corrected) {
    model.gate_output.add_to(logits, logits, inner, count);
  } else {
    model.uncorrected_gate_output.apply(logits, inner, count);
  }
  transpose(by_part, logits, count, parts);
}

std::tuple<vector<float>, vector<float>, vector<i32>> Scorer::gate_logits(In<float> vectors,
                                                                          In<i64> matches) {
  const i64 lengths = model.order - 1, dim = model.network.dim, tokens = len(vectors) / dim;
  require(lengths > 0 && len(vectors) == tokens * dim);
  require(matches.size_bytes() == tokens * lengths * sizeof(Matches));
  const auto* found = reinterpret_cast<const Matches*>(matches.data());
  vector<float> all_logits, count_log_probs;
  vector<i32> matched(tokens);
  for (i64 token = 0; token < tokens; ++token) {
    const i64 column = token % CHUNK;
    if (column == 0) {
      hidden = {const_cast<float*>(&vectors[token * dim]), dim};
      run_gate(found + token * lengths, min(tokens - token, CHUNK), false);
    }
    for (i64 part = 0; part <= 2 * lengths; ++part) {
      const float prior = by_part[PRESENCE * LINE + part][column];
      all_logits.push_back(prior > SHUT ? by_part[part][column] + prior : -INFINITY);
      if (part > 0) count_log_probs.push_back(std::log(by_part[CHANCE * LINE + part][column]));
    }
    for (const Matches& own : std::span(found + token * lengths, lengths))
      matched[token] += own.kinds + own.pruned > 0;
  }
  return {std::move(all_logits), std::move(count_log_probs), std::move(matched)};
}

// Replaces the softmax's log-probabilities with the mixture's, as `Gate` in `nn/model.py` does. The
// parts are the softmax, each context's words by their counts less one, and then all of them alike.
// Here a lane is a token.
void Scorer::mix(const Matches* found, i64 count) {
  const i64 parts = 2 * model.order - 1;
  const View presences = by_part.from(PRESENCE * LINE), chances = by_part.from(CHANCE * LINE);
  run_gate(found, count, true);
  for (i64 at = 0; at < count; at += LANES) {
    const auto logit = [&](i64 part) {
      return load(by_part[part] + at) + load(presences[part] + at);
    };
    Floats peak = logit(0), shares{}, counted{};
    for (i64 part = 1; part < parts; ++part) peak = at_least(logit(part), peak);
    for (i64 part = 0; part < parts; ++part) {
      const Floats share = exp(logit(part) - peak);
      shares += share, counted += share * load(chances[part] + at);
    }
    // In logarithms, since the softmax's part may be too small for a float.
    const Floats own = logit(0) - peak + load(figures[SCORE] + at);
    const Floats others = if_positive(counted, log(counted), own + SHUT);
    const Floats larger = at_least(own, others);
    const Floats part = exp(own - larger), both = part + exp(others - larger);
    store(figures[SCORE] + at, larger + log(both / shares));
    store(figures[RELIANCE] + at, part / both);
  }
}

vector<u8> Scorer::start_state() const {
  const vector<i32> latest(latest_words, i32(model.end_id));
  vector<u8> state(4 * (room.state_size + latest_words) + 24 * max<i64>(model.order - 2, 0));
  std::memcpy(&state[4 * room.state_size], latest.data(), 4 * latest_words);
  return state;
}

std::pair<double, i64> Scorer::step(Out<u8> state, i32 word) {
  const i64 lengths = max<i64>(model.order - 1, 0), lead = latest_words + 1;
  const i64 memory = 4 * room.state_size;
  require(word < model.size);
  u8 *latest = state.data() + memory, *nodes = latest + 4 * latest_words;
  std::copy_n(state.data(), memory, reinterpret_cast<u8*>(room.states[0]));
  std::memcpy(&words[1], latest, 4 * latest_words);
  require_within(In<i32>(&words[1], latest_words), 0, model.size);
  words[lead] = i32(word < 0 ? model.unk_id : word);
  for (i64 at = 1; at < lead; ++at) starts[at + 1] = words[at] == model.end_id;
  model.output.prefetch_word(words[lead]), prefetch(&model.log_unigram[words[lead]]);
  Matches* found = lengths ? &own_found[lengths] : nullptr;
  for (i64 level = 0; level + 1 < lengths; ++level) {
    Matches& before = own_found[level];
    const u8* node = nodes + 24 * level;
    before = {i64(eight_bytes(node) & UINT32_MAX), 0, 0, 0, i64(eight_bytes(node + 8)), NONE,
              i64(eight_bytes(node + 16))};
    const Level& own = model.trie->levels[level + 1];
    if (before.ngram < own.before || before.ngram >= own.before + own.size) before.ngram = NONE;
    if (before.ngram != NONE) model.trie->expect(level + 1, before.ngram - own.before, words[lead]);
  }
  if (found) model.trie->expect(0, words[lead - 1], words[lead]);
  const Chunk chunk{&words[lead], &starts[lead], 1};
  model.network.read(chunk, room), hidden = room.hidden, predict(chunk, nullptr);
  if (found) model.trie->look_up(&words[lead], 1, found), mix(found, 1);
  std::copy_n(reinterpret_cast<const u8*>(room.states[0]), memory, state.data());
  std::memcpy(latest, &words[2], 4 * latest_words);
  i64 matched = 1;
  for (i64 level = 0; level < lengths; ++level) {
    const std::array<i64, 3> node{found[level].times, found[level].length, found[level].ngram};
    if (level + 1 < lengths) std::memcpy(nodes + 24 * level, node.data(), sizeof node);
    matched = found[level].times ? found[level].length + 1 : matched;
  }
  return {log_prob(0, word), matched};
}

vector<float> Scorer::read(In<i32> latest, Out<float> memories, i64 rows) {
  const i64 dim = model.network.dim, memory = room.state_size;
  require(len(latest) == rows * latest_words && len(memories) == rows * memory);
  vector<float> vectors(rows * dim);
  for (i64 row = 0; row < rows; ++row) {
    Chunk chunk = take(latest.subspan(row * latest_words, latest_words), latest_words, 0, NONE);
    starts[latest_words + 1] = chunk.words[-1] == model.end_id, chunk.count = 1;
    std::copy_n(memories.data() + row * memory, memory, room.states[0]);
    model.network.read(chunk, room);
    std::copy_n(room.states[0], memory, memories.data() + row * memory);
    std::copy_n(room.hidden[0], dim, &vectors[row * dim]);
  }
  return vectors;
}

void Scorer::distributions(const Weights& vocabulary, In<float> vectors, In<i32> latest,
                           Out<float> out) {
  constexpr i64 TOGETHER = 12;
  const i64 size = model.size, dim = model.network.dim, rows = len(vectors) / dim;
  require(len(latest) == rows * latest_words && len(out) == rows * size);
  if (!whole.data) whole = Matrix(TOGETHER + 1, size);
  const Matrix some(TOGETHER, dim);
  float* counted = whole[TOGETHER];
  for (i64 row = 0; row < rows; ++row) {
    const i64 own = row % TOGETHER, count = min(rows - row, TOGETHER);
    for (i64 at = 0; at < count && !own; ++at)
      std::copy_n(&vectors[(row + at) * dim], dim, some[at]);
    if (!own) vocabulary.apply(whole, some, count);
    float* scores = whole[own];
    Floats peaks = load(scores);
    for (i64 at = 0; at < size; at += LANES) peaks = at_least(load(scores + at), peaks);
    const float peak = highest(peaks);
    double total = 0;
    for (i64 first = 0; first < size; first += 1024) {  // or rounding would lose the rare words
      Floats sums{};
      for (i64 at = first; at < min(first + 1024, size); at += LANES)
        sums += exp(load(scores + at) - peak);
      total += sum(sums);
    }
    hidden = some.from(own);
    const float log_share =
        model.order ? add_counts(latest.subspan(row * latest_words, latest_words), counted) : 0;
    const auto shift = float(log_share - peak - std::log(total));
    for (i64 at = 0; at < size; at += LANES) {
      const Floats own_part = load(scores + at) + shift, others = load(counted + at);
      store(scores + at, if_positive(others, log(others + exp(own_part)), own_part)),
          store(counted + at, Floats{});
    }
    std::copy_n(scores, size, &out[row * size]);
  }
}

// Each word's probability from the counts, by the gate's shares. Returns ln of the softmax's share.
float Scorer::add_counts(In<i32> latest, float* counted) {
  Chunk chunk = take(latest, latest_words, 0, NONE);
  words[latest_words + 1] = 0, chunk.count = 1;  // any word will do
  const Matches* found = look_up(chunk);
  mix(found, 1);
  const i64 lengths = model.order - 1;
  const auto logit = [&](i64 part) {
    return double(by_part[part][0]) + by_part[PRESENCE * LINE + part][0];
  };
  double peak = logit(0), total = 0;
  for (i64 part = 1; part <= 2 * lengths; ++part) peak = max(peak, logit(part));
  for (i64 part = 0; part <= 2 * lengths; ++part) total += std::exp(logit(part) - peak);
  const double log_total = peak + std::log(total);
  for (i64 at = 0; at < lengths; ++at) {
    const Matches& own = found[at];
    if (own.context == NONE || !own.kinds) continue;
    const auto by_count =
        float(std::exp(logit(1 + at) - log_total) / double(max<i64>(own.total - own.kinds, 1)));
    const auto alike = float(std::exp(logit(1 + lengths + at) - log_total) / double(own.kinds));
    model.trie->for_followers(own.context, [&](i64 word, i64 times) {
      counted[word] += by_count * float(times - 1) + alike;
    });
  }
  return float(logit(0) - log_total);
}

Stepper::Stepper(const Normaliser& normaliser, u64 mark)
    : scorer(normaliser), start(scorer.start_state()), end_id(normaliser.model.end_id) {
  for (i64 shift = 0; shift < 64; shift += 8) start.push_back(mark >> shift);
}

bool Stepper::owns(In<u8> state) const {
  return len(state) == len(start) && std::ranges::equal(state.last(8), std::span(start).last(8));
}

std::pair<double, i64> Stepper::step(In<u8> state, i32 word) {
  require(owns(state));
  next.assign(state.begin(), state.end());
  const auto result = scorer.step(std::span(next).first(len(next) - 8), word);
  if (word == end_id) next = start;
  return result;
}

vector<float> log_partition(In<float> hidden, In<float> vectors, In<float> offsets) {
  require(!offsets.empty() && len(vectors) >= len(offsets) && len(vectors) % len(offsets) == 0);
  const i64 dim = len(vectors) / len(offsets), count = len(hidden) / dim;
  const Weights words = output_layer(vectors, offsets, dim);
  const Matrix terms(PANEL, len(offsets));
  vector<float> log_zs(padded(count, PANEL));
  for (i64 first = 0; first < count; first += PANEL) {
    const View rows{const_cast<float*>(&hidden[first * dim]), dim};
    log_sums(&log_zs[first], words, len(offsets), rows, min(count - first, PANEL), terms, false);
  }
  log_zs.resize(count);
  return log_zs;
}

}  // namespace NCE_ISA
