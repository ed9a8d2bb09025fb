// The core as a Python module. `__init__.pyi` has its Python types.
//
// An array arrives as a span over its memory, with no copy, and a vector leaves as a flat array. An
// object that holds on to spans keeps their arrays alive, by `nb::keep_alive<1, N>`, where 1 is the
// object and 2 is its first argument. For a constructor that takes keywords, that argument is the
// dictionary of them all. All but the shortest calls release the GIL.
//
// Everything that needs nanobind is in this one file, since its headers are slow to compile.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <numbers>
#include <numeric>

#include "classifier/bucket_counter.h"
#include "classifier/classifier.h"
#include "classifier/label_learner.h"
#include "classifier/secret_finder.h"
#include "classifier/signatures.h"
#include "embedding/bag_encoder.h"
#include "embedding/bags.h"
#include "embedding/batch_loss.h"
#include "lm/document_cache.h"
#include "lm/predictor.h"
#include "lm/scorer.h"
#include "lm/stepper.h"
#include "lm/trainer.h"
#include "ngrams/arpa.h"
#include "ngrams/counting.h"
#include "ngrams/hash_index_builder.h"
#include "ngrams/indexing.h"
#include "ngrams/leave_out.h"
#include "ngrams/level_packer.h"
#include "ngrams/pruning.h"
#include "ngrams/word_probs.h"
#include "text/bpe_learner.h"
#include "text/cleaning.h"
#include "text/json_escapes.h"
#include "text/line_ends.h"
#include "text/line_hashes.h"
#include "text/near_copies.h"
#include "text/numbers.h"
#include "text/query_formatter.h"
#include "text/regular_rows.h"
#include "text/repetition.h"
#include "text/searching.h"
#include "text/token_lists.h"
#include "text/word_encoder.h"
#include "text/word_screen.h"
#include "vectors/parsing.h"
#include "vectors/subwords.h"
#include "vectors/word_learner.h"

namespace nb = nanobind;

namespace nanobind::detail {

// A span accepts a contiguous, aligned array of exactly its type, or () as an empty array. A span
// of constant bytes also accepts `bytes`.
template <class T> struct type_caster<std::span<T>> {
  NB_TYPE_CASTER(std::span<T>, const_name("numpy.ndarray"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if constexpr (std::is_same_v<T, const uint8_t>) {
      if (PyBytes_Check(source.ptr())) {
        const bytes text = borrow<bytes>(source);
        value = {static_cast<T*>(text.data()), text.size()};
        return true;
      }
    }
    if (PyTuple_Check(source.ptr())) {
      return PyTuple_Size(source.ptr()) == 0;
    }
    ndarray<T, c_contig, device::cpu> array;
    if (!try_cast(source, array, /*convert=*/false)) {
      return false;
    }
    value = {array.data(), array.size()};
    return reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0 || value.empty();
  }
};

// A returned vector becomes a numpy array that owns it, with no copy.
template <class T> struct type_caster<std::vector<T>> {
  NB_TYPE_CASTER(std::vector<T>, const_name("numpy.ndarray"))

  template <class Policy>
  static handle from_cpp(Value&& numbers, Policy /*policy*/, cleanup_list* /*cleanup*/) {
    auto* kept = new Value(std::move(numbers));
    kept->reserve(1);  // so that even an empty array has an address
    const capsule owner(kept, [](void* vector) noexcept { delete static_cast<Value*>(vector); });
    return nanobind::cast(ndarray<numpy, T>(kept->data(), {kept->size()}, owner)).release();
  }
};

}  // namespace nanobind::detail

namespace NCE_ISA {

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

namespace {

constexpr nb::call_guard<nb::gil_scoped_release> NO_GIL;

// Reading arguments

template <class T> T convert(nb::handle object) {
  T value{};
  require(nb::try_cast(object, value), "an array has the wrong type");
  return value;
}

// A Python value that converts itself to whatever type it initialises.
struct Field {
  nb::object object;
  template <class T> operator T() const { return convert<T>(object); }
};

// Keyword arguments by their names, or a tuple's items by their indices. It lets a struct be filled
// without repeating its members' types: `{.dim = fields["dim"]}` converts to the type of `dim`, or
// throws if it cannot.
struct Fields {
  nb::handle object;
  template <class Key> Field operator[](Key key) const { return {object[key]}; }
};

// Reads a list of tuples, each with the fields of an `EmbeddingTable::Tier`.
EmbeddingTable read_table(nb::handle tuples, i64 num_rows, i64 dim) {
  vector<EmbeddingTable::Tier> tiers;
  for (const nb::handle tuple : tuples) {
    const Fields items{tuple};
    tiers.push_back({.num_rows = items[0],
                     .bits = items[1],
                     .codes = items[2],
                     .scales = items[3],
                     .mean = items[4]});
  }
  return {tiers, num_rows, dim};
}

// The result is valid for as long as the strings are.
vector<Text> read_strings(const nb::list& strings) {
  vector<Text> texts;
  texts.reserve(strings.size());
  for (const nb::handle string : strings) {
    texts.push_back(convert<Text>(string));
  }
  return texts;
}

nb::bytes to_bytes(In<u8> bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// text/

void construct_character_classes(CharacterClasses* self, const nb::object& classify) {
  new (self) CharacterClasses([classify](i64 first_code, i64 end_code) {
    const nb::gil_scoped_acquire gil;
    const nb::object block = classify(first_code, end_code);
    const auto classes = convert<In<u8>>(block);
    return vector<u8>(classes.begin(), classes.end());
  });
}

vector<i32> look_up_strings(WordTable& table, const nb::list& strings, bool adds_new_words) {
  return table.look_up_each(read_strings(strings), adds_new_words);
}

// Returns the strings as lines of UTF-8 with their ends, or None unless each is a string of one
// line. Python would first join them in a wider encoding, if even one had a character beyond ASCII.
nb::object join_lines(const nb::list& strings) {
  vector<Text> lines(strings.size());
  vector<i64> ends(strings.size());
  vector<nb::object> encoded;  // Asking a string for its UTF-8 would leave a copy inside it.
  i64 size = 0;
  for (i64 index = 0; index < len(lines); ++index) {
    const nb::object string = strings[index];
    if (!PyUnicode_Check(string.ptr())) {
      return nb::none();
    }
    if (PyUnicode_IS_ASCII(string.ptr())) {
      lines[index] = convert<Text>(string);
    } else {
      encoded.push_back(nb::steal(PyUnicode_AsUTF8String(string.ptr())));
      if (!encoded.back().is_valid()) {
        PyErr_Clear();
        return nb::none();
      }
      lines[index] = as_text(convert<In<u8>>(encoded.back()));
    }
    if (lines[index].find('\n') != Text::npos) {
      return nb::none();
    }
    size += len(lines[index]) + 1;
    ends[index] = size;
  }
  const nb::object data = nb::steal(PyBytes_FromStringAndSize(nullptr, size));
  if (!data.is_valid()) {
    throw nb::python_error();
  }
  char* to = PyBytes_AS_STRING(data.ptr());
  for (const Text line : lines) {
    std::memcpy(to, line.data(), line.size());
    to[line.size()] = '\n';
    to += line.size() + 1;
  }
  return nb::make_tuple(data, std::move(ends));
}

nb::list list_words(const WordTable& table) {
  nb::list words;
  for (i64 index = 0; index < table.size(); ++index) {
    words.append(table[index]);
  }
  return words;
}

void bind_text(nb::module_& core) {
  nb::class_<CharacterClasses>(core, "CharacterClasses")
      .def("__init__", &construct_character_classes);
  core.def("find_lines_to_clean", &find_lines_to_clean, NO_GIL);
  core.def("tidy_white_space", &tidy_white_space, NO_GIL);
  core.def("expand_unicode_escapes", &expand_unicode_escapes, NO_GIL);
  core.def("unquote_json_strings", &unquote_json_strings, NO_GIL);
  core.def("find_line_ends", &find_line_ends, NO_GIL);
  core.def("find_line_ends_in_ids", &find_line_ends_in_ids, NO_GIL);
  core.def("join_lines", &join_lines);
  core.def("hash_lines", &hash_lines, NO_GIL);
  core.def("read_regular_rows", &read_regular_rows, NO_GIL);
  core.def("is_utf8", &is_utf8, NO_GIL);
  core.def("format_numbers", &format_numbers, NO_GIL);
  core.def("flag_repetitive_records", &flag_repetitive_records, NO_GIL);
  core.def("find_block_end", &find_block_end, NO_GIL);
  nb::class_<NearCopySearch>(core, "NearCopySearch")
      .def(nb::init<In<u8>, i64, i64, In<i64>>(), nb::keep_alive<1, 2>(), NO_GIL)
      .def("record_anchors", &NearCopySearch::record_anchors, NO_GIL)
      .def("find_copies", &NearCopySearch::find_copies, NO_GIL);
  nb::class_<WordScreen>(core, "WordScreen")
      .def(nb::init<In<u8>>(), NO_GIL)
      .def("find_odd_words", &WordScreen::find_odd_words, NO_GIL);

  nb::class_<WordTable>(core, "WordTable")
      .def(nb::init<>())
      .def("__len__", &WordTable::size)
      .def("num_bytes", &WordTable::num_bytes)
      .def("find_or_add_all", &WordTable::find_or_add_all, NO_GIL)
      .def("look_up_each", &look_up_strings)
      .def("words", &list_words)
      .def("spellings_from", &WordTable::spellings_from);
  nb::class_<WordEncoder>(core, "WordEncoder")
      .def(nb::init<In<u8>, In<i32>, i64, In<i32>, In<float>>(), nb::keep_alive<1, 5>(),
           nb::keep_alive<1, 6>(), NO_GIL)
      .def("encode", &WordEncoder::encode, NO_GIL);

  nb::class_<PreTokenizer>(core, "PreTokenizer")
      .def(nb::init<const CharacterClasses&, i64, i64, bool>(), nb::keep_alive<1, 2>());
  nb::class_<BpeModel>(core, "BpeModel")
      .def(nb::init<const PreTokenizer&, In<u8>, In<u8>, In<u8>, bool, bool>(),
           nb::keep_alive<1, 2>());
  nb::class_<BpeEncoder>(core, "BpeEncoder")
      .def(nb::init<const BpeModel&>(), nb::keep_alive<1, 2>())
      .def("__len__", &BpeEncoder::num_cached_pieces)
      .def("encode", &BpeEncoder::encode, NO_GIL);
  core.def("learn_bpe", &learn_bpe, NO_GIL);
  core.def("join_json_strings", &join_json_strings, NO_GIL);
  core.def("contains", &contains);
  core.def("straighten_apostrophes", &straighten_apostrophes, NO_GIL);
}

void construct_query_formatter(QueryFormatter* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  new (self) QueryFormatter({.end_id = fields["end_id"],
                             .unk_id = fields["unk_id"],
                             .first_order = fields["first_order"],
                             .max_order = fields["max_order"]});
}

void bind_text_formatting(nb::module_& core) {
  nb::class_<QueryFormatter>(core, "QueryFormatter")
      .def("__init__", &construct_query_formatter)
      .def("format", &QueryFormatter::format, NO_GIL)
      .def_ro("num_tokens", &QueryFormatter::num_tokens)
      .def_ro("num_oov", &QueryFormatter::num_oov)
      .def_ro("nats", &QueryFormatter::nats)
      .def_ro("known_nats", &QueryFormatter::known_nats);
}

// ngrams/

template <class Span> vector<Span> read_arrays(const nb::tuple& tuple) {
  vector<Span> arrays;
  for (const nb::handle array : tuple) {
    arrays.push_back(convert<Span>(array));
  }
  return arrays;
}

void construct_trie(Trie* self, In<i64> level_sizes, const nb::tuple& arrays, bool is_unpruned,
                    i64 end_id) {
  new (self) Trie(level_sizes, read_arrays<In<i64>>(arrays), is_unpruned, end_id);
}

void construct_hash_index(HashIndex* self, const Trie& trie, const nb::tuple& buckets,
                          const nb::tuple& summaries) {
  new (self) HashIndex(trie, read_arrays<In<u8>>(buckets), read_arrays<In<float>>(summaries));
}

void construct_hash_index_builder(HashIndexBuilder* self, const Trie& trie,
                                  const nb::tuple& buckets) {
  new (self) HashIndexBuilder(trie, read_arrays<Out<u8>>(buckets));
}

void leave_out_some_records(const Trie& trie, const HashIndex* index, In<i32> words,
                            In<i64> record_ends, bool is_corpus, i64 first_record, i64 end_record,
                            Out<float> counts, Out<u8> is_counted) {
  leave_out_records(trie, index, {words, record_ends, is_corpus}, first_record, end_record, counts,
                    is_counted);
}

void bind_hash_index(nb::module_& core) {
  nb::class_<HashIndex>(core, "HashIndex")
      .def("__init__", &construct_hash_index, nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>());
  nb::class_<HashIndexBuilder>(core, "HashIndexBuilder")
      .def("__init__", &construct_hash_index_builder, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def_static("count_bucket_bytes", &HashTable::count_bucket_bytes)
      .def("build", &HashIndexBuilder::build, NO_GIL)
      .def("summaries", &HashIndexBuilder::summaries);
  core.def("leave_out_records", &leave_out_some_records, nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), NO_GIL);
}

void bind_ngrams(nb::module_& core) {
  nb::class_<Trie>(core, "Trie")
      .def("__init__", &construct_trie, nb::keep_alive<1, 3>())
      .def("look_up_text", &Trie::look_up_text, NO_GIL)
      .def("list_successors", &Trie::list_successors)
      .def("find_ngrams", &Trie::find_ngrams, NO_GIL)
      .def("is_valid", &Trie::is_valid, NO_GIL)
      .def("grade_ngrams", &grade_ngrams, NO_GIL)
      .def("zero_singleton_grades", &zero_singleton_grades, NO_GIL);
  nb::class_<TrieWalk>(core, "TrieWalk")
      .def(nb::init<const Trie&, i64, In<u16>, i64>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 4>())
      .def("next", &TrieWalk::next, NO_GIL);
  nb::class_<LevelPacker>(core, "LevelPacker")
      .def(nb::init<i64, i64, i64, bool>())
      .def("add", &LevelPacker::add, NO_GIL)
      .def("finish", &LevelPacker::finish, NO_GIL)
      .def("take_array", &LevelPacker::take_array);
  core.def("read_ngrams", &read_ngrams, NO_GIL);
  core.def("read_sort_keys", &read_sort_keys, NO_GIL);
  core.def("group_by_bucket", &group_by_bucket, NO_GIL);
  core.def("sort_and_merge_ngrams", &sort_and_merge_ngrams, NO_GIL);
  core.def("find_repeats_within_lines", &find_repeats_within_lines, NO_GIL);
  core.def("format_arpa_rows", &format_arpa_rows, NO_GIL);
  core.def("find_extensions", &find_extensions, NO_GIL);
  core.def("mean_word_probs", &compute_mean_word_probs, NO_GIL);
}

// lm/: scoring

void construct_model(Model* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  const Model::Settings settings{.vocab_size = fields["vocab_size"],
                                 .dim = fields["dim"],
                                 .gate_dim = fields["gate_dim"],
                                 .num_layers = fields["num_layers"],
                                 .span = fields["span"],
                                 .end_id = fields["end_id"],
                                 .unk_id = fields["unk_id"],
                                 .has_cache = fields["has_cache"],
                                 .fills_cache = fields["fills_cache"]};
  const nb::object weights = kwargs["weights"];
  const WeightReader read_weight = [&](const std::string& name, i64 size) {
    const auto numbers = convert<In<float>>(weights[name.c_str()]);
    require(len(numbers) == size);
    return numbers;
  };
  new (self) Model(
      settings, read_weight, read_table(kwargs["input_table"], settings.vocab_size, settings.dim),
      read_table(kwargs["output_table"], settings.vocab_size, settings.dim), fields["trie"]);
}

void score_into_arrays(Scorer& scorer, In<i32> ids, i64 first, i64 history_start, bool continues,
                       In<float> given_counts, Out<double> log_probs, Out<float> log_zs,
                       Out<float> softmax_posteriors, Out<i32> longest_ngram_counts,
                       Out<float> hidden) {
  scorer.score(ids, first, history_start, continues, given_counts,
               {log_probs, log_zs, softmax_posteriors, longest_ngram_counts, hidden});
}

// Scores whole lines in one call. It returns the total log-probability, the number of tokens, the
// number of unknown words, and each token's log-probability as the bytes of a float64.
nb::tuple score_ids(Scorer& scorer, In<i32> ids) {
  vector<double> log_probs(ids.size());
  {
    const nb::gil_scoped_release released;
    scorer.score(ids, 0, NONE, false, {}, {.log_probs = log_probs});
  }
  const double total = std::accumulate(log_probs.begin(), log_probs.end(), 0.0);
  const i64 num_unknown = std::ranges::count_if(ids, [](i32 id) { return id < 0; });
  return nb::make_tuple(total, len(ids), num_unknown,
                        nb::bytes(log_probs.data(), log_probs.size() * sizeof(double)));
}

nb::tuple score_text(Scorer& scorer, const WordEncoder& encoder, In<u8> text) {
  return score_ids(scorer, encoder.encode(text));
}

void construct_cache_settings(CacheSettings* self, In<float> log_unigram, i32 end_id, i32 unk_id,
                              bool fills_cache) {
  require(min(end_id, unk_id) >= 0 && max(end_id, unk_id) < len(log_unigram));
  new (self) CacheSettings{log_unigram, end_id, unk_id, fills_cache ? HISTORY_CACHE_SIZE : 0};
}

void bind_lm_scoring(nb::module_& core) {
  nb::class_<Model>(core, "Model")
      .def("__init__", &construct_model, nb::keep_alive<1, 2>())
      .def_prop_ro("context_size", &Model::context_size)
      .def_prop_ro("state_size", [](const Model& model) { return model.network.state_size(); })
      .def("build_output_layer", &Model::build_output_layer, NO_GIL)
      .def("compute_gate_logits", &Model::compute_gate_logits, NO_GIL);
  const nb::class_<LinearLayer> opaque_to_python(core, "LinearLayer");
  nb::class_<Normaliser>(core, "Normaliser")
      .def(nb::init<const Model&, In<float>, In<float>, In<float>, float, bool, bool>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>());
  nb::class_<Scorer>(core, "Scorer")
      .def(nb::init<const Normaliser&, const HashIndex*>(), nb::arg(), nb::arg().none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("score", &score_into_arrays, NO_GIL)
      .def("score_ids", &score_ids)
      .def("score_text", &score_text);
  nb::class_<CacheSettings>(core, "HistoryCache")
      .def("__init__", &construct_cache_settings, nb::keep_alive<1, 2>())
      .def("compute_evidence", &compute_cache_evidence, NO_GIL)
      .def("compute_distribution", &compute_cache_distribution, NO_GIL);
  core.attr("HISTORY_CACHE_SIZE") = HISTORY_CACHE_SIZE;
  core.def("log_partition", &compute_log_partition, NO_GIL);
  core.def("compute_cache_statistics", &compute_cache_statistics, NO_GIL);
  core.attr("CACHE_WINDOW") = CACHE_WINDOW;
  core.attr("MAX_CACHE_SEGMENT") = MAX_CACHE_SEGMENT;
}

// lm/: decoding

// Returns the bytes of a decoder's state. Any other object gives no bytes, which `Stepper` refuses.
In<u8> read_state(nb::handle state) {
  if (!PyBytes_Check(state.ptr())) {
    return {};
  }
  return {reinterpret_cast<const u8*>(PyBytes_AS_STRING(state.ptr())),
          size_t(PyBytes_GET_SIZE(state.ptr()))};
}

nb::bytes start_state(const Stepper& stepper) { return to_bytes(stepper.start_state()); }

// Returns the log-probability, the next state, and the length of the longest matching n-gram.
nb::object step_by_id(Stepper& stepper, nb::handle state, i32 id) {
  const StepResult result = stepper.step(read_state(state), id);
  return nb::make_tuple(result.log_prob, to_bytes(stepper.next_state()), result.ngram_length);
}

// Steps by words that are Python's objects. Decoders call it for every word of every hypothesis, so
// it runs Python only to find the ids of a word that `encoder` lacks, and for unusual arguments.
class WordStepper {
 public:
  // `encoder` may be null. `token_ids(word, opens_line)` returns a tuple of ids, and
  // `fallback(state, word)` does all that `advance` does.
  WordStepper(Stepper& stepper, const WordEncoder* encoder, nb::object token_ids,
              nb::object fallback)
      : stepper(stepper),
        encoder(encoder),
        token_ids(std::move(token_ids)),
        fallback(std::move(fallback)) {}

  // Returns the word's log-probability, the next state, and the length of its last n-gram.
  nb::object advance(nb::handle state, nb::handle word) {
    const std::optional<double> earlier_log_prob = start_word(state, word, find_id(word));
    if (!earlier_log_prob) {
      return fallback(state, word);
    }
    const nb::bytes next_state = to_bytes(stepper.next_state());
    const StepResult last = stepper.finish_step();
    return nb::make_tuple(*earlier_log_prob + last.log_prob, next_state, last.ngram_length);
  }

  // This is `BaseScore` of nce_lm/kenlm.py, whose states are the `_value` of their holders.
  double base_score(nb::handle in_holder, nb::handle word, nb::handle out_holder) {
    const i64 id = find_id(word);  // It comes first, since it often has to wait for memory.
    const nb::object state = nb::getattr(in_holder, value_name);
    const std::optional<double> earlier_log_prob = start_word(state, word, id);
    if (!earlier_log_prob) {
      const nb::object results = fallback(state, word);
      nb::setattr(out_holder, value_name, results[1]);
      return nb::cast<double>(results[0]) / std::numbers::ln10;
    }
    const nb::bytes next_state = to_bytes(stepper.next_state());
    const double log_prob = *earlier_log_prob + stepper.finish_step().log_prob;
    nb::setattr(out_holder, value_name, next_state);
    return log_prob / std::numbers::ln10;
  }

 private:
  i64 find_id(nb::handle word) const {
    Text spelling;
    return encoder != nullptr && nb::try_cast(word, spelling) ? encoder->find_id(spelling) : NONE;
  }

  // Scores all but the last of the word's tokens, and starts the step for that one. Returns the
  // total of the others, or nothing if `fallback` must do the work. `id` is from `find_id`.
  std::optional<double> start_word(nb::handle state_object, nb::handle word, i64 id) {
    In<u8> state = read_state(state_object);
    if (!stepper.is_state_of_this_model(state)) {
      return {};
    }
    if (id != NONE) {
      stepper.start_step(state, i32(id));
      return 0;
    }
    const bool opens_line = std::ranges::equal(state, stepper.start_state());
    const auto ids = nb::cast<nb::tuple>(token_ids(word, opens_line));
    if (ids.empty()) {
      return {};
    }
    double total = 0;
    for (size_t i = 0; i + 1 < ids.size(); ++i) {
      total += stepper.step(state, nb::cast<i32>(ids[i])).log_prob;
      state = stepper.next_state();
    }
    stepper.start_step(state, nb::cast<i32>(ids[ids.size() - 1]));
    return total;
  }

  Stepper& stepper;
  const WordEncoder* encoder;
  nb::object token_ids;
  nb::object fallback;
  nb::object value_name = nb::steal(PyUnicode_InternFromString("_value"));
};

void compute_distributions(NextWordPredictor& predictor, In<float> hidden, In<i32> latest_words,
                           Out<float> log_probs) {
  predictor.compute_distributions({hidden, latest_words}, log_probs);
}

vector<double> compute_set_log_probs(NextWordPredictor& predictor, In<float> hidden,
                                     In<i32> latest_words, WordSet& set) {
  return predictor.compute_set_log_probs({hidden, latest_words}, set);
}

vector<i32> sample_next_words(NextWordPredictor& predictor, In<float> hidden, In<i32> latest_words,
                              In<double> uniforms) {
  return predictor.sample({hidden, latest_words}, uniforms);
}

void bind_lm_decoding(nb::module_& core) {
  // Its methods hold the GIL, so threads may share one.
  nb::class_<Stepper>(core, "Stepper")
      .def(nb::init<const Normaliser&, const HashIndex*, u64>(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("start_state", &start_state)
      .def("step_by_id", &step_by_id, nb::arg().none(), nb::arg());
  nb::class_<WordStepper>(core, "WordStepper")
      .def(nb::init<Stepper&, const WordEncoder*, nb::object, nb::object>(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("advance", &WordStepper::advance, nb::arg().none(), nb::arg().none())
      .def("base_score", &WordStepper::base_score, nb::arg("in_state"), nb::arg("word"),
           nb::arg("out_state"));
  nb::class_<NetworkStepper>(core, "NetworkStepper")
      .def(nb::init<const Model&>(), nb::keep_alive<1, 2>())
      .def("advance", &NetworkStepper::advance, NO_GIL);
  nb::class_<WordSet>(core, "WordSet")
      .def(nb::init<const Model&, In<u8>>(), nb::keep_alive<1, 2>());
  nb::class_<NextWordPredictor>(core, "NextWordPredictor")
      .def(nb::init<const Model&, const LinearLayer&>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("compute_distributions", &compute_distributions, NO_GIL)
      .def("compute_set_log_probs", &compute_set_log_probs, NO_GIL)
      .def("sample", &sample_next_words, NO_GIL);
}

// lm/: training

CountedCorpus read_counted_corpus(nb::handle tuple) {
  const Fields items{tuple};
  return {.trie = items[0],
          .ids = items[1],
          .min_counts = items[2],
          .block_length = items[3],
          .counted_per_block = items[4],
          .log_unigram = items[5],
          .document_starts = items[6]};
}

NoiseSampler read_noise_sampler(nb::handle tuple) {
  const Fields items{tuple};
  return {.base_probs = items[0],
          .keep_probs = items[1],
          .aliases = items[2],
          .first_bigrams = items[3],
          .second_words = items[4],
          .masses_before = items[5]};
}

vector<i32> draw_noise(nb::handle tuple, u64 seed, In<i32> previous_words, i64 num_draws) {
  const NoiseSampler sampler = read_noise_sampler(tuple);
  sampler.check();
  require(num_draws > 0);
  require_within(previous_words, 0, len(sampler.base_probs));
  vector<i32> words(len(previous_words) * num_draws);
  for (i64 token = 0; token < len(previous_words); ++token) {
    const i64 first = token * num_draws;
    sampler.draw(seed + first, previous_words[token], Out<i32>(words).subspan(first, num_draws));
  }
  return words;
}

TrainerSettings read_trainer_settings(const Fields& fields) {
  return {.dim = fields["dim"],
          .gate_dim = fields["gate_dim"],
          .window = fields["window"],
          .num_sequences = fields["num_sequences"],
          .num_noise_samples = fields["num_noise_samples"],
          .num_shards = fields["num_shards"],
          .objective = Objective(convert<u8>(fields["objective"].object)),
          .noise_source = NoiseSource(convert<u8>(fields["noise_source"].object)),
          .learns_gamma = fields["learns_gamma"],
          .use_bf16 = fields["use_bf16"],
          .noise_ratio = fields["noise_ratio"],
          .log_z_penalty = fields["log_z_penalty"],
          .activation_penalty = fields["activation_penalty"],
          .min_softmax_weight = fields["min_softmax_weight"],
          .input_dropout = fields["input_dropout"],
          .output_dropout = fields["output_dropout"],
          .weight_decay = fields["weight_decay"]};
}

void construct_trainer(Trainer* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  vector<DenseParameter> parameters;
  for (const nb::handle tuple : kwargs["parameters"]) {
    parameters.push_back({.weights = convert<Out<float>>(tuple[0]),
                          .gradient_means = convert<Out<float>>(tuple[1]),
                          .gradient_squares = convert<Out<float>>(tuple[2])});
  }
  vector<TableParameter> tables;
  for (const nb::handle tuple : kwargs["tables"]) {
    tables.push_back(
        {.vectors = convert<Out<float>>(tuple[0]), .row_states = convert<Out<float>>(tuple[1])});
  }
  new (self) Trainer(TrainingSetup{.settings = read_trainer_settings(fields),
                                   .parameters = std::move(parameters),
                                   .tables = std::move(tables),
                                   .log_unigram = fields["log_unigram"],
                                   .sampler = read_noise_sampler(kwargs["sampler"]),
                                   .carried_outputs = fields["carried_outputs"],
                                   .carried_cells = fields["carried_cells"],
                                   .corpus = read_counted_corpus(kwargs["corpus"])});
}

double train_on_batch(Trainer& trainer, In<i32> inputs, In<i32> targets, In<u8> starts_history,
                      In<i64> positions, u64 seed, i64 step_number, double dense_rate,
                      float row_rate, float total_row_decay) {
  const Batch batch{inputs, targets, starts_history, positions, seed};
  return trainer.step(batch, step_number, dense_rate, row_rate, total_row_decay);
}

vector<float> leave_one_out_features(nb::handle tuple, In<i64> positions, i64 num_sequences) {
  const CountedCorpus corpus = read_counted_corpus(tuple);
  const nb::gil_scoped_release released;
  return compute_leave_one_out_features(corpus, positions, num_sequences);
}

void bind_lm_training(nb::module_& core) {
  nb::class_<Trainer>(core, "Trainer")
      .def("__init__", &construct_trainer, nb::keep_alive<1, 2>())
      .def("step", &train_on_batch, NO_GIL);
  core.def("draw_noise", &draw_noise);
  core.def("compute_leave_one_out_features", &leave_one_out_features);
}

// vectors/

void construct_word_model(WordModel* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  const WordModel model{.dim = fields["dim"],
                        .window = fields["window"],
                        .draws_per_block = fields["draws_per_block"],
                        .end_id = fields["end_id"],
                        .is_cbow = fields["is_cbow"],
                        .noise_ratio = fields["noise_ratio"],
                        .max_step = fields["max_step"],
                        .inputs = fields["inputs"],
                        .contexts = fields["contexts"],
                        .memos = fields["memos"],
                        .input_rates = fields["input_rates"],
                        .context_rates = fields["context_rates"],
                        .memo_rates = fields["memo_rates"],
                        .offsets = fields["offsets"],
                        .bag_starts = fields["bag_starts"],
                        .bag_rows = fields["bag_rows"],
                        .memo_indices = fields["memo_indices"],
                        .memo_periods = fields["memo_periods"],
                        .memo_uses_left = fields["memo_uses_left"]};
  model.check();
  new (self) WordModel(model);
}

void bind_vectors(nb::module_& core) {
  nb::class_<WordModel>(core, "WordModel")
      .def("__init__", &construct_word_model, nb::keep_alive<1, 2>())
      .def("learn", &WordModel::learn, NO_GIL);
  core.def("sample_words_and_noise", &sample_words_and_noise, NO_GIL);
  core.def("hash_ngrams", &hash_ngrams, NO_GIL);
  core.def("parse_usual_numbers", &parse_usual_numbers);
  core.def("are_finite_floats", &are_finite_floats);
  core.attr("BLOCK_WORDS") = BLOCK_WORDS;
}

// embedding/

void construct_embedding_table(EmbeddingTable* self, const nb::list& tiers, i64 num_rows, i64 dim) {
  new (self) EmbeddingTable(read_table(tiers, num_rows, dim));
}

void sum_bagged_rows(const EmbeddingTable& table, In<i32> starts, In<i32> rows, bool normalises,
                     Out<float> sums) {
  sum_bags(table, Bags(starts, rows, table.num_rows()), normalises, sums);
}

void update_rows(Out<float> table, Out<float> gradient_squares, In<i32> starts, In<i32> rows,
                 In<float> gradients, float rate) {
  const Bags bags(starts, rows, len(gradient_squares));
  update_bagged_rows(table, gradient_squares, bags, gradients, rate);
}

void construct_subword_model(SubwordModel* self, const nb::list& tokens, In<double> log_probs,
                             i32 unk_id) {
  new (self) SubwordModel(read_strings(tokens), log_probs, unk_id);
}

void construct_bag_encoder(BagEncoder* self, const SubwordModel* model,
                           const nb::object& normalise_character, const nb::object& encode_word) {
  const auto normalise = [normalise_character](i64 code) -> std::optional<std::string> {
    const nb::gil_scoped_acquire gil;
    const nb::object form = normalise_character(code);
    if (form.is_none()) {
      return std::nullopt;
    }
    return std::string(convert<Text>(form));
  };
  const auto encode = [encode_word](Text word) {
    const nb::gil_scoped_acquire gil;
    vector<i32> ids;
    for (const nb::handle id : encode_word(word)) {
      ids.push_back(convert<i32>(id));
    }
    require_within(In<i32>(ids), 0, INT32_MAX);
    return ids;
  };
  new (self) BagEncoder(model, normalise, encode);
}

void bind_embedding(nb::module_& core) {
  nb::class_<EmbeddingTable>(core, "EmbeddingTable")
      .def("__init__", &construct_embedding_table, nb::keep_alive<1, 2>())
      .def("sum_bags", &sum_bagged_rows, NO_GIL);
  core.def("update_rows", &update_rows, NO_GIL);
  core.def("rank_within_batch", &rank_within_batch, NO_GIL);
  nb::class_<SubwordModel>(core, "SubwordModel").def("__init__", &construct_subword_model);
  nb::class_<BagEncoder>(core, "BagEncoder")
      .def("__init__", &construct_bag_encoder, nb::arg().none(), nb::arg(), nb::arg(),
           nb::keep_alive<1, 2>())
      .def("encode", &BagEncoder::encode, NO_GIL);
}

// classifier/: features

void construct_dictionary(Dictionary* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  const Dictionary::Settings settings{.num_buckets = fields["num_buckets"],
                                      .min_ngram = fields["min_ngram"],
                                      .max_ngram = fields["max_ngram"],
                                      .word_ngrams = fields["word_ngrams"],
                                      .reference_length = fields["reference_length"]};
  const nb::object alphabet = kwargs["alphabet"];
  new (self) Dictionary(alphabet.is_none() ? nullptr : convert<const Alphabet*>(alphabet),
                        fields["fasttext_words"], fields["fasttext_labels"], fields["kept_buckets"],
                        fields["keeps_all"], settings);
}

// Returns the bytes of the texts from `first` up to `end`, and the offset just after each in those.
std::tuple<nb::bytes, vector<i64>> copy_texts(const Texts& texts, i64 first, i64 end) {
  std::string data;
  vector<i64> ends;
  for (i64 index = first; index < end; ++index) {
    data += texts[index];
    if (!data.empty() && data.back() != '\n') {
      data += '\n';
    }
    ends.push_back(len(data));
  }
  return {nb::bytes(data.data(), data.size()), std::move(ends)};
}

void bind_classifier_features(nb::module_& core) {
  nb::class_<Texts>(core, "Texts")
      .def(nb::init<In<u8>, In<i64>>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("__len__", &Texts::size)
      .def("copy_range", &copy_texts);
  nb::class_<Lines, Texts>(core, "Lines").def(nb::init<In<u8>>(), nb::keep_alive<1, 2>());
  nb::class_<Alphabet>(core, "Alphabet")
      .def(nb::init<In<i32>, In<i32>, In<u8>, In<i64>>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("compute_signatures", &compute_signatures, NO_GIL)
      .def("count_words", &count_words, NO_GIL);
  nb::class_<Dictionary>(core, "Dictionary")
      .def("__init__", &construct_dictionary, nb::keep_alive<1, 2>())
      .def("count_buckets", &count_buckets, NO_GIL)
      .def("measure_coverage", &measure_coverage, NO_GIL);
  nb::class_<SignatureIndex>(core, "SignatureIndex")
      .def(nb::init<In<u16>, Out<u32>>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("best_agreements", &SignatureIndex::best_agreements, NO_GIL)
      .def("add", &SignatureIndex::add, NO_GIL);
  const nb::class_<SecretFinder::StringList> string_list(core, "StringList");
  nb::class_<SecretFinder>(core, "SecretFinder")
      .def(nb::init<const Alphabet&>(), nb::keep_alive<1, 2>())
      .def("list_strings", &SecretFinder::list_strings, NO_GIL)
      .def("count", &SecretFinder::count, NO_GIL)
      .def("mark", &SecretFinder::mark, NO_GIL);
  core.attr("NUM_BUCKETS") = NUM_BUCKETS;
  core.attr("SIGNATURE_SIZE") = SIGNATURE_SIZE;
  core.attr("SLOTS_PER_SIGNATURE") = SignatureIndex::SLOTS_PER_SIGNATURE;
}

// classifier/: prediction and training

InputTable read_input_table(nb::handle table, i64 num_rows, i64 dim) {
  if (nb::isinstance<ProductTable>(table)) {
    return *convert<const ProductTable*>(table);
  }
  return read_table(table, num_rows, dim);
}

void construct_classifier(Classifier* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  const Dictionary& dictionary = *convert<const Dictionary*>(kwargs["dictionary"]);
  const i64 dim = fields["dim"];
  const Classifier::Output output{
      .kind = Classifier::Output::Kind(convert<u8>(fields["output_kind"].object)),
      .children = fields["children"],
      .competition = fields["competition"],
      .knots = fields["knots"],
      .knot_logits = fields["knot_logits"],
      .full_coverage = fields["full_coverage"],
      .counts_symbols = fields["counts_symbols"]};
  new (self)
      Classifier(dictionary, read_input_table(kwargs["input_table"], dictionary.num_rows, dim), dim,
                 fields["embedding_dim"], fields["vectors"], fields["biases"], output);
}

// Stops Python's collector of cycles for as long as it lives. The thread must hold the GIL.
class PausedGarbageCollector {
 public:
  PausedGarbageCollector() = default;
  PausedGarbageCollector(const PausedGarbageCollector&) = delete;
  PausedGarbageCollector& operator=(const PausedGarbageCollector&) = delete;
  ~PausedGarbageCollector() {
    if (was_enabled) {
      PyGC_Enable();
    }
  }

 private:
  bool was_enabled = PyGC_Disable() != 0;
};

// Returns a list of (name, probability) for each text. Making those here saves a short text more
// time than its prediction takes.
nb::list predict_names(Predictor& predictor, const Texts& texts, In<float> embeddings, i64 top,
                       const nb::list& names) {
  const auto [labels, probabilities] = [&] {
    const nb::gil_scoped_release released;
    return predictor.predict(texts, embeddings, top);
  }();
  // These objects hold no cycles, and looking for some took a fifth of the time.
  const PausedGarbageCollector paused;
  nb::list predictions;
  for (i64 first = 0; first < len(labels); first += top) {
    nb::list pairs;
    for (i64 index = first; index < first + top; ++index) {
      require(labels[index] < i64(names.size()));
      pairs.append(nb::make_tuple(names[labels[index]], probabilities[index]));
    }
    predictions.append(pairs);
  }
  return predictions;
}

void construct_label_model(LabelModel* self, const nb::kwargs& kwargs) {
  const Fields fields{kwargs};
  new (self) LabelModel{.dictionary = fields["dictionary"],
                        .texts = *convert<const Texts*>(kwargs["texts"]),
                        .labels = fields["labels"],
                        .label_offsets = fields["label_offsets"],
                        .dim = fields["dim"],
                        .batch_size = fields["batch_size"],
                        .objective = Objective(convert<u8>(fields["objective"].object)),
                        .are_exclusive = fields["are_exclusive"],
                        .dropout = fields["dropout"],
                        .output_rate = fields["output_rate"],
                        .feature_table = fields["feature_table"],
                        .label_vectors = fields["label_vectors"],
                        .label_biases = fields["label_biases"],
                        .gradient_squares = fields["gradient_squares"],
                        .row_rates = fields["row_rates"],
                        .log_noise_probs = fields["log_noise_probs"],
                        .may_learn_secrets = fields["may_learn_secrets"]};
}

void bind_classifier(nb::module_& core) {
  nb::class_<ProductTable>(core, "ProductTable")
      .def(nb::init<i64, i64, In<u8>, In<float>, In<u8>, In<float>>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>())
      .def("decompress", &ProductTable::decompress, NO_GIL);
  nb::class_<Classifier>(core, "Classifier")
      .def("__init__", &construct_classifier, nb::keep_alive<1, 2>())
      .def_ro("dim", &Classifier::dim);
  nb::class_<Predictor>(core, "Predictor")
      .def(nb::init<const Classifier&>(), nb::keep_alive<1, 2>())
      .def("predict", &Predictor::predict, NO_GIL)
      .def("predict_names", &predict_names)
      .def("probabilities", &Predictor::probabilities, NO_GIL)
      .def("scores", &Predictor::scores, NO_GIL);
  nb::class_<LabelModel>(core, "LabelModel")
      .def("__init__", &construct_label_model, nb::keep_alive<1, 2>())
      .def("learn", &LabelModel::learn, NO_GIL);
}

void bind_all(nb::module_& core) {
  // Python does not free every object at exit, and nanobind would report those as leaks.
  nb::set_leak_warnings(false);
  bind_text(core);
  bind_text_formatting(core);
  bind_ngrams(core);
  bind_hash_index(core);
  bind_lm_scoring(core);
  bind_lm_decoding(core);
  bind_lm_training(core);
  bind_embedding(core);
  bind_vectors(core);
  bind_classifier_features(core);
  bind_classifier(core);
  core.attr("CACHE_LINE_FLOATS") = CACHE_LINE_FLOATS;
  core.attr("HAS_FAST_BF16") = has_fast_bf16();
}

}  // namespace
}  // namespace NCE_ISA

// This extra macro makes the preprocessor expand NCE_MODULE_NAME before NB_MODULE pastes it.
#define NCE_MODULE(name) NB_MODULE(name, core)
NCE_MODULE(NCE_MODULE_NAME) { NCE_ISA::bind_all(core); }
