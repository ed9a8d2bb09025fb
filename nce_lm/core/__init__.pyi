"""What Python can call in the core. The C++ headers that are named below have the details.

An array must be contiguous and of exactly the stated type, since it is never copied. Its shape is
ignored, and () stands for an empty one. Returned arrays are flat: a shape in a docstring is the one
to reshape to. Arrays that do not fit each other raise ValueError.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Int32s: TypeAlias = NDArray[np.int32]
_Int64s: TypeAlias = NDArray[np.int64]
_Uint16s: TypeAlias = NDArray[np.uint16]
_Uint32s: TypeAlias = NDArray[np.uint32]
_Floats: TypeAlias = NDArray[np.float32]
_Doubles: TypeAlias = NDArray[np.float64]
_Bytes: TypeAlias = NDArray[np.uint8]
_Array: TypeAlias = NDArray[Any]
_MaybeEmpty: TypeAlias = NDArray[Any] | tuple[()]
# For each tier of a stored table: its rows, bits, codes, scales and mean. tables/embedding_table.h
_Tiers: TypeAlias = Iterable[tuple[object, ...]]
# The fields of `CountedCorpus`, in order. lm/leave_one_out.h
_CountedCorpus: TypeAlias = tuple[object, ...]

USABLE_INSTRUCTION_SETS: list[str]
"""The instruction sets whose builds can run here, from the fastest to the slowest."""
INSTRUCTION_SET: str
"""The one that was loaded."""
CACHE_LINE_FLOATS: int
"""The floats in a cache line. The trainers' rows are padded to a multiple of this."""
HAS_FAST_BF16: bool
"""Whether the trainer's matrix products are faster in bf16 on this processor."""

# text/

class CharacterClasses:
    """A class for each character, found a block at a time by `classify(first_code, end_code)`."""

    def __init__(self, classify: Callable[[int, int], bytes], /) -> None: ...

def find_lines_to_clean(text: bytes, classes: CharacterClasses, /) -> _Int64s:
    """Return the indices of the lines that cleaning might change. See text/cleaning.h."""

def tidy_white_space(
    text: bytes, record_ends: _Int64s, classes: CharacterClasses, /
) -> tuple[_Bytes, _Int64s, _Int64s]:
    """Return the text with clean white space, its records' ends, and its doubtful lines."""

def expand_unicode_escapes(json: bytes, /) -> _Bytes:
    """Return JSON with UTF-8 in place of the escapes of characters beyond ASCII."""

def unquote_json_strings(literals: bytes, /) -> tuple[_Bytes, _Int64s]:
    """Return what some joined literals stand for, each with an LF, and where each one ends."""

def find_line_ends(text: bytes | _Bytes, /) -> _Int64s:
    """Return the offset just after each LF."""

def find_line_ends_in_ids(ids: NDArray[np.int32], end_id: int, /) -> _Int64s:
    """Return the position just after each `end_id`."""

def join_lines(strings: list[str], /) -> tuple[bytes, _Int64s] | None:
    """Return the strings as lines with their ends, or None unless each is valid and one line."""

def hash_lines(text: bytes, line_ends: _Int64s, /) -> NDArray[np.uint64]:
    """Return a hash of each line, given the offset just after each."""

def read_regular_rows(
    lines: bytes, delimiter: int, column: int, num_columns: int, /
) -> tuple[_Bytes, _Int64s]:
    """Return one column of CSV or TSV, with an LF after each cell, and where each one ends."""

def is_utf8(text: bytes, /) -> bool:
    """Return whether the text is valid UTF-8."""

def format_numbers(numbers: NDArray[np.float64], notation: str, precision: int, /) -> _Bytes:
    """Return a line for each number, as `%` prints it with the notation "f" or "g"."""

def flag_repetitive_records(text: bytes, sizes: _Int64s, /) -> _Bytes:
    """Return 1 for each record that mostly repeats itself. `sizes` has the records' lengths."""

def find_block_end(text: _Bytes, start: int, stop: int, /) -> int:
    """Return where a block for `NearCopySearch` can end, at or soon after `stop`."""

class NearCopySearch:
    """The search for near copies among one block's lines. See text/near_copies.h."""

    def __init__(self, text: _Bytes, start: int, end: int, sizes: _Int64s, /) -> None: ...
    def record_anchors(self, slots: NDArray[np.uint64], /) -> None:
        """Look the block's anchors up in the table, and add them. Blocks must come in order."""
    def find_copies(self, min_copied_fraction: float, /) -> _Int64s:
        """Return the near copies' start and end offsets, as [lines, 2]."""

class WordScreen:
    """Picks the words that are spelt unlike those of a sample. See text/word_screen.h."""

    def __init__(self, sample: bytes, /) -> None: ...
    def find_odd_words(self, text: bytes, /) -> _Int64s:
        """Return the start and the end of each run of such words, as [runs, 2]."""

class WordTable:
    """Numbers distinct words from 0, in the order in which they are added."""

    def __len__(self) -> int: ...
    def num_bytes(self) -> int:
        """Return the length of all the words, with a space after each."""
    def find_or_add_all(self, text: bytes, /) -> _Int32s:
        """Return the index of each word and line end of a clean text, adding those that are new."""
    def look_up_each(self, words: list[str], adds_new_words: bool, /) -> _Int32s:
        """Return each word's index. A new word is either added, or gets -1."""
    def words(self) -> list[str]:
        """Return the word that has each index."""
    def spellings_from(self, first_index: int, /) -> _Bytes:
        """Return the words from that index on, each followed by a space."""

class WordEncoder:
    """Turns clean text into a model's word ids. See text/word_encoder.h."""

    def __init__(
        self,
        vocabulary: bytes,
        ids: _Int32s,
        end_id: int,
        spelling_rows: _Int32s,
        spelling_log_probs: _Floats,
        /,
    ) -> None: ...
    def encode(self, text: bytes, /) -> _Int32s:
        """Return an id for each word and line end. An unknown word's id is negative."""

class PreTokenizer:
    """Splits words into the pre-tokens that no merge may cross. See text/bpe.h."""

    def __init__(
        self,
        classes: CharacterClasses,
        max_run: int,
        max_digit_run: int,
        splits_contractions: bool,
        /,
    ) -> None: ...

class BpeModel:
    """The tokens and merges of a byte-pair encoding, which threads may share. See text/bpe.h."""

    def __init__(
        self,
        pre_tokenizer: PreTokenizer,
        token_list: bytes,
        merge_list: bytes,
        byte_token_list: bytes,
        is_byte_level: bool,
        adds_prefix_space: bool,
        /,
    ) -> None: ...

class BpeEncoder:
    """Applies a byte-pair encoding in one thread. Its length is the number of cached pieces."""

    def __init__(self, model: BpeModel, /) -> None: ...
    def __len__(self) -> int: ...
    def encode(self, text: bytes, id_map: _MaybeEmpty, /) -> _Int32s:
        """Return the id of each token and line end, or else its entry in `id_map`."""

def learn_bpe(
    pre_tokenizer: PreTokenizer, text: bytes, max_tokens: int, min_count: int, /
) -> tuple[_Bytes, _Bytes]:
    """Return the tokens, and the two halves of each merge, as text with a space after each."""

def join_json_strings(json: bytes, other_bytes: bytes, /) -> tuple[_Bytes, int]:
    """Return all the strings of some JSON as one, and their number. See text/token_lists.h."""

def contains(text: bytes, part: bytes, /) -> bool:
    """Return `part in text`, many times as fast if the text is long and the part is short."""

def straighten_apostrophes(text: bytes, classes: CharacterClasses, /) -> _Bytes:
    """Straighten each curly apostrophe that is inside a word. See text/searching.h."""

class QueryFormatter:
    """Formats tokens as KenLM's `query` does, and sums them. See text/query_formatter.h."""

    num_tokens: int
    num_oov: int
    nats: float
    known_nats: float

    def __init__(self, *, end_id: int, unk_id: int, first_order: int, max_order: int) -> None: ...
    def format(
        self,
        spellings: bytes,
        starts: _Int64s,
        ends: _Int64s,
        ids: _Int32s,
        log_probs: _Doubles,
        record_ends: _Int64s,
        record_log_probs: _Doubles,
        lists_line_ends: bool,
        /,
    ) -> _Bytes:
        """Return the output for the next tokens, and for the records that end among them."""

# ngrams/

class Trie:
    """A read-only view of stored n-gram counts. See ngrams/trie.h."""

    def __init__(
        self, level_sizes: _Int64s, arrays: tuple[_Int64s, ...], is_unpruned: bool, end_id: int, /
    ) -> None: ...
    def look_up_text(self, ids: _Int32s, /) -> _Int64s:
        """Return the [1 + tokens, order - 1, 7] matches of running text. Row 0 is unused."""
    def list_successors(self, context: int, /) -> _Int64s:
        """Return [2, successors]: the words that follow a context, and their counts."""
    def find_ngrams(self, words: _Int32s, /) -> _Int64s:
        """Return [2, n-grams]: the ids and the counts of [order, n-grams] words, or zeros."""
    def is_valid(self) -> bool:
        """Return whether the arrays form a valid trie, which anything but a look-up needs."""
    def grade_ngrams(self) -> _Uint16s:
        """Return a grade for each n-gram, which rises with its usefulness. See ngrams/pruning.h."""
    def zero_singleton_grades(self, grades: _Uint16s, /) -> None:
        """Zero the grades of n-grams that were counted once or whose last word's grade is 0."""

class HashIndex:
    """A read-only view of the stored index of a trie. See ngrams/hash_index.h."""

    def __init__(
        self, trie: Trie, buckets: tuple[_Bytes, ...], summaries: tuple[_Floats, ...], /
    ) -> None: ...

class HashIndexBuilder:
    """Makes the arrays of a `HashIndex`. See ngrams/hash_index_builder.h."""

    def __init__(self, trie: Trie, buckets: tuple[_Bytes, ...], /) -> None: ...
    @staticmethod
    def count_bucket_bytes(num_ngrams: int, /) -> int:
        """Return the size of the array of buckets for a level that has so many n-grams."""
    def build(self) -> bool:
        """Fill the buckets, which must be zeros. Return whether the trie could be indexed."""
    def summaries(self, level: int, /) -> _Floats:
        """Return a level's distinct summaries, as [summaries, 4]."""

def leave_out_records(
    trie: Trie,
    index: HashIndex | None,
    words: _Int32s,
    record_ends: _Int64s,
    is_corpus: bool,
    first_record: int,
    end_record: int,
    counts: _Floats,
    is_counted: _Bytes,
    /,
) -> None:
    """Fill the last two arrays for the tokens of some records. See ngrams/leave_out.h."""

class TrieWalk:
    """Lists a trie's n-grams in dictionary order, skipping any whose grade is too low."""

    def __init__(self, trie: Trie, order: int, grades: _MaybeEmpty, min_grade: int, /) -> None: ...
    def next(self, max_ngrams: int, /) -> tuple[_Int32s, _Int64s]:
        """Return the next [n-grams, order] words and their counts, which are empty at the end."""

class LevelPacker:
    """Packs n-grams into the arrays of one level of a trie. See ngrams/level_packer.h."""

    def __init__(
        self, level: int, order: int, vocab_size: int, adds_to_prefixes: bool, /
    ) -> None: ...
    def add(self, words: _Int32s, counts: _Int64s, /) -> None:
        """Append [order, n-grams] words, which must come in dictionary order."""
    def finish(self) -> int:
        """Complete the arrays, and return the number of nodes."""
    def take_array(self, index: int, /) -> _Int64s:
        """Remove and return what has been packed of one array since the last call."""

def read_ngrams(ids: _Int32s, end_id: int, order: int, positions: _Int64s, /) -> _Int32s:
    """Return the [order, n-grams] words of the n-grams whose second words are at the positions."""

def read_sort_keys(
    ids: _Int32s, end_id: int, num_words: int, bits_per_word: int, positions: _Int64s, /
) -> _Int64s:
    """Return numbers that sort as the first words of the n-grams at those positions do."""

def group_by_bucket(
    positions: _Int64s, keys: _Int64s, bucket_starts: _Int64s, /
) -> tuple[_Int32s, _Int64s]:
    """Return the positions grouped by their keys' buckets, and the groups' boundaries."""

def sort_and_merge_ngrams(
    words: _Int32s, counts: _Int64s, order: int, adds_counts: bool, /
) -> tuple[_Int32s, _Int64s]:
    """Sort [order, n-grams] words. Equal n-grams get the sum of their counts, or the largest."""

def find_repeats_within_lines(
    ids: _Int32s, end_id: int, order: int, word_counts: _Int64s, max_line_length: int, /
) -> _Int64s:
    """Return the position, length and count of each n-gram that a line repeats, as [n-grams, 3]."""

def format_arpa_rows(
    ngrams: _Int32s, log_probs: _Doubles, backoffs: _Doubles, spellings: bytes, offsets: _Int64s, /
) -> _Bytes:
    """Return the lines of an ARPA file for [length, n-grams] words. See ngrams/arpa.h."""

def find_extensions(
    level_contexts: _Int32s,
    level_words: _Int32s,
    num_contexts: int,
    contexts: _Int32s,
    words: _Int32s,
    /,
) -> _Int32s:
    """Return the index in a level of each context and word, or -1. See ngrams/indexing.h."""

def mean_word_probs(
    hidden: _Floats,
    log_zs: _Floats,
    starts: _Int64s,
    words: _Int32s,
    vectors: _Floats,
    offsets: _Floats,
    /,
) -> _Floats:
    """Return each word's mean probability over its context's histories. See ngrams/word_probs.h."""

# lm/

class LinearLayer:
    """A linear layer, laid out for the core. Python only passes it on."""

class Model:
    """A trained language model, which threads may share. See lm/model.h."""

    context_size: int
    """How many of a history's latest words the model reads directly."""
    state_size: int
    """The floats in the recurrent state."""

    def __init__(
        self,
        *,
        weights: Mapping[str, _Array],
        input_table: _Tiers,
        output_table: _Tiers,
        trie: Trie | None,
        vocab_size: int,
        dim: int | None,
        gate_dim: int,
        num_layers: int | None,
        span: int | None,
        end_id: int,
        unk_id: int,
        has_cache: bool,
        fills_cache: bool,
    ) -> None:
        """Either the layers of an LSTM or the span of a log-bilinear network must be 0."""
    def build_output_layer(self) -> LinearLayer:
        """Return a copy of the whole output table, for computing whole distributions."""
    def compute_gate_logits(
        self, hidden: _Floats, counts: _Floats, cache: _Floats, /
    ) -> tuple[_Floats, _Floats, _Int32s]:
        """Run the gate without its sharpness and corrections, so that those can be fitted.

        `hidden` is [tokens, dim], and `counts` is [4, order - 1, tokens]. `cache` is from
        `HistoryCache.compute_evidence`, or is empty if the gate has no cache.

        Return the logits as [tokens, components], with -inf for a masked component; each token's
        log-probability under the components after the softmax; and how many of each token's
        contexts the counts know.
        """

HISTORY_CACHE_SIZE: int
"""The latest tokens of a history that the gate's cache holds."""

class HistoryCache:
    """Predicts a history's own words again. Threads may share it. See lm/history_cache.h."""

    def __init__(
        self, log_unigram: _Floats, end_id: int, unk_id: int, fills_cache: bool, /
    ) -> None:
        """If it is not filled, it stays as empty as at the start of a line."""
    def compute_evidence(
        self, ids: _Int32s, document_starts: _Int64s, positions: _Int64s, /
    ) -> _Floats:
        """Return [5, positions]. With no `document_starts`, each line is a history."""
    def compute_distribution(
        self, latest_words: _Int32s, word_weight: float, phrase_weight: float, /
    ) -> _Floats:
        """Return each word's probability under a mixture of the two components."""

class Normaliser:
    """A model together with a way of finding ln Z. See lm/normaliser.h."""

    def __init__(
        self,
        model: Model,
        head_vectors: _MaybeEmpty,
        head_offsets: _MaybeEmpty,
        shortlist_weights: _MaybeEmpty,
        constant_log_z: float,
        charges_spelling: bool,
        use_int8: bool,
        /,
    ) -> None: ...

class Scorer:
    """Scores running text in one thread. See lm/scorer.h."""

    def __init__(self, normaliser: Normaliser, index: HashIndex | None, /) -> None: ...
    def score(
        self,
        ids: _Int32s,
        first: int,
        history_start: int,
        continues: bool,
        given_counts: _MaybeEmpty,
        log_probs: _Array,
        log_zs: _MaybeEmpty,
        softmax_posteriors: _MaybeEmpty,
        longest_ngram_counts: _MaybeEmpty,
        hidden: _MaybeEmpty,
        /,
    ) -> None:
        """Score len(log_probs) tokens from `first` on, into the last five arrays.

        Those are float64, float32, float32, int32 and float32. With a `history_start` of -1, each
        line is a history of its own.
        """
    def score_ids(self, ids: _Int32s, /) -> tuple[float, int, int, bytes]:
        """Score whole lines. Return the total log-probability, the number of tokens, the number of
        unknown words, and each token's log-probability as the bytes of a float64.
        """
    def score_text(self, encoder: WordEncoder, text: bytes, /) -> tuple[float, int, int, bytes]:
        """Do the same for clean text whose words are the model's tokens."""

class NetworkStepper:
    """Runs the network alone, a word at a time, in one thread. See lm/predictor.h."""

    def __init__(self, model: Model, /) -> None: ...
    def advance(
        self, latest_words: _Int32s, recurrent_states: _Floats, num_rows: int, /
    ) -> _Floats:
        """Advance each row's state in place by its last word, and return [rows, dim] vectors."""

class WordSet:
    """A set of words whose total probability is wanted often, by one thread at a time."""

    def __init__(self, model: Model, is_member: _Bytes, /) -> None: ...

class NextWordPredictor:
    """Predicts the word after each of several histories, in one thread. See lm/predictor.h."""

    def __init__(self, model: Model, output_layer: LinearLayer, /) -> None: ...
    def compute_distributions(
        self, hidden: _Floats, latest_words: _Int32s, log_probs: _Floats, /
    ) -> None:
        """Fill the [rows, vocabulary] `log_probs` with each history's exact distribution."""
    def compute_set_log_probs(
        self, hidden: _Floats, latest_words: _Int32s, words: WordSet, /
    ) -> _Doubles:
        """Return, for each history, ln of the probability that the next word is in the set."""
    def sample(self, hidden: _Floats, latest_words: _Int32s, uniforms: _Doubles, /) -> _Int32s:
        """Draw a word after each history, or -1 if its scores are not finite."""

class Stepper:
    """Scores one word at a time, after states that are bytes. Threads may share it."""

    def __init__(
        self, normaliser: Normaliser, index: HashIndex | None, model_tag: int, /
    ) -> None: ...
    def start_state(self) -> bytes:
        """Return the state at the start of a line. lm/stepper.h gives its layout."""
    def step_by_id(self, state: object, word_id: int, /) -> tuple[float, bytes, int]:
        """Return the log-probability, the next state, and the longest matching n-gram's length."""

class WordStepper:
    """Steps by whole words, with as little Python as it can. See bindings.cpp."""

    def __init__(
        self, stepper: Stepper, encoder: WordEncoder | None, token_ids: Any, fallback: Any, /
    ) -> None: ...
    def advance(self, state: object, word: object, /) -> tuple[float, Any, int]:
        """Return the log-probability, the next state, and the longest matching n-gram's length."""
    def base_score(self, in_state: Any, word: str | bytes, out_state: Any) -> float:
        """Do what `BaseScore` does in nce_lm/kenlm.py."""

def log_partition(hidden: _Floats, vectors: _Floats, offsets: _Floats, /) -> _Floats:
    """Return logsumexp(hidden @ vectors.T + offsets) for each of the [tokens, dim] vectors."""

CACHE_WINDOW: int
"""The tokens that the document cache remembers."""
MAX_CACHE_SEGMENT: int
"""The most tokens that it can read in one segment."""

def compute_cache_statistics(ids: _Int32s, model_probs: _Floats, segments: _Int64s, /) -> _Floats:
    """Return the document cache's [tokens, 10] statistics. See lm/document_cache.h."""

class Trainer:
    """Trains a one-layer LSTM in place. See lm/training_setup.h for the arguments."""

    def __init__(
        self,
        *,
        parameters: Iterable[tuple[_Array, _Array, _Array]],
        tables: Iterable[tuple[_Array, _Array]],
        carried_outputs: _Array,
        carried_cells: _Array,
        log_unigram: _Array,
        sampler: tuple[_Array | tuple[()], ...],
        corpus: _CountedCorpus,
        dim: int | None,
        window: int | None,
        num_sequences: int | None,
        gate_dim: int,
        num_noise_samples: int | None,
        num_shards: int,
        objective: int,
        noise_source: int,
        learns_gamma: bool,
        use_bf16: bool,
        noise_ratio: float | None,
        log_z_penalty: float,
        activation_penalty: float,
        min_softmax_weight: float,
        input_dropout: float,
        output_dropout: float,
        weight_decay: float,
    ) -> None:
        """Each parameter comes with Adam's two means, and each table with its rows' states."""
    def step(
        self,
        inputs: _Array,
        targets: _Array,
        starts_history: _Bytes,
        positions: _Int64s,
        seed: int,
        step_number: int,
        dense_rate: float,
        row_rate: float,
        total_row_decay: float,
        /,
    ) -> float:
        """Learn from a batch of [window, sequences] int32 tokens, and return its mean loss."""

def draw_noise(
    sampler: tuple[_Array | tuple[()], ...], seed: int, previous_words: _Array, num_draws: int, /
) -> _Array:
    """Return the [previous words, draws] noise words that a step with that seed draws."""

def compute_leave_one_out_features(
    corpus: _CountedCorpus, positions: _Int64s, num_sequences: int, /
) -> _Floats:
    """Return the gate's inputs for [window, sequences] training tokens. See lm/leave_one_out.h."""

# vectors/

BLOCK_WORDS: int
"""The consecutive words that learn together and share their noise."""

class WordModel:
    """Trains word vectors in place. Threads may share it. See vectors/word_learner.h."""

    def __init__(
        self,
        *,
        dim: int,
        window: int,
        draws_per_block: int,
        end_id: int,
        is_cbow: bool,
        noise_ratio: float,
        max_step: float,
        inputs: _Array,
        contexts: _Array,
        memos: _Array,
        input_rates: _Array,
        context_rates: _Array,
        memo_rates: _Array,
        offsets: _Array,
        bag_starts: _Array,
        bag_rows: _Array,
        memo_indices: _Array,
        memo_periods: _Array,
        memo_uses_left: _Array,
    ) -> None: ...
    def learn(self, words: _Int32s, noise: _Int32s, learning_rate: float, /) -> tuple[float, float]:
        """Return the summed loss of a sample of the blocks, and the weight of their true pairs."""

def sample_words_and_noise(
    corpus: _Int32s,
    spans: _Int64s,
    seed: int,
    end_id: int,
    draws_per_block: int,
    keep_probs: _Int32s,
    thresholds: _Doubles,
    aliases: _Int32s,
    /,
) -> tuple[_Int32s, _Int32s]:
    """Return the words that subsampling keeps, and their noise. See vectors/sampling.h."""

def hash_ngrams(
    text: bytes, word_lengths: _Int64s, min_length: int, max_length: int, as_fasttext: bool, /
) -> tuple[_Int64s, NDArray[np.uint64]]:
    """Return each character n-gram's word and hash. See vectors/subwords.h."""

class EmbeddingTable:
    """A table of vectors, which may be quantised. See tables/embedding_table.h."""

    def __init__(self, tiers: _Tiers, num_rows: int, dim: int, /) -> None: ...
    def sum_bags(self, starts: _Int32s, rows: _Int32s, normalises: bool, sums: _Floats, /) -> None:
        """Write the sum of each bag of rows to a row of `sums`. See embedding/bags.h."""

def update_rows(
    table: _Floats,
    gradient_squares: _Floats,
    starts: _Int32s,
    rows: _Int32s,
    gradients: _Floats,
    rate: float,
    /,
) -> None:
    """Take an Adagrad step on the rows of some bags. See embedding/bags.h."""

def rank_within_batch(scores: _Floats, size: int, /) -> float:
    """Replace square scores by their gradients, and return the loss. See embedding/batch_loss.h."""

class SubwordModel:
    """The vocabulary of WordPiece or of a unigram model. See embedding/subword_model.h."""

    def __init__(self, tokens: list[str], log_probs: _MaybeEmpty, unk_id: int, /) -> None: ...

class BagEncoder:
    """Turns texts into bags of token ids, in one thread. See embedding/bag_encoder.h."""

    def __init__(
        self,
        model: SubwordModel | None,
        normalise_character: Callable[[int], str | None],
        encode_word: Callable[[str], list[int]],
        /,
    ) -> None: ...
    def encode(self, texts: bytes, text_ends: _Int64s, /) -> tuple[_Int32s, _Int32s]:
        """Return the `starts` and the `rows` of a bag for each clean text."""

def parse_usual_numbers(text: bytes, /) -> _Floats:
    """Return the decimal numbers in a text, or none if any is unusual. See vectors/parsing.h."""

def are_finite_floats(data: bytes, /) -> bool:
    """Return whether those bytes, as float32s, have no infinity and no NaN."""

# classifier/

NUM_BUCKETS: int
"""The number of buckets that features are hashed into."""
"""The low bits of a counting cell, which do not belong to its count."""
SIGNATURE_SIZE: int
"""The numbers in a MinHash signature."""
SLOTS_PER_SIGNATURE: int
"""The hash table entries that an index needs for each signature."""

class Texts:
    """Texts that lie end to end, with their n + 1 boundaries."""

    def __init__(self, data: bytes | _Bytes, offsets: _Int64s, /) -> None: ...
    def __len__(self) -> int: ...
    def copy_range(self, first: int, end: int, /) -> tuple[bytes, _Int64s]:
        """Return those texts, each ended by an LF unless it is empty, and the offset after each."""

class Lines(Texts):
    """The lines of a text, each with its line feed. Whatever follows the last one is left out."""

    def __init__(self, data: bytes, /) -> None: ...

class Alphabet:
    """What the classifier knows about characters. See classifier/terms.h."""

    def __init__(
        self, properties: _Int32s, replaced: _Int32s, replacements: bytes, offsets: _Int64s, /
    ) -> None: ...
    def compute_signatures(
        self, texts: Texts, chosen: _Int64s, boilerplate: _Bytes, min_terms: int, /
    ) -> _Uint16s:
        """Return the chosen texts' MinHash signatures. See classifier/signatures.h."""
    def count_words(self, texts: Texts, chosen: _Int64s, /) -> _Int64s:
        """Return the number of words in each of the texts with the chosen indices."""

class Dictionary:
    """Maps a text's features to the rows of a table. See classifier/dictionary.h."""

    def __init__(
        self,
        *,
        alphabet: Alphabet | None,
        fasttext_words: bytes,
        fasttext_labels: bytes,
        kept_buckets: _MaybeEmpty,
        keeps_all: bool,
        num_buckets: int,
        min_ngram: int,
        max_ngram: int,
        word_ngrams: int,
        reference_length: int,
    ) -> None: ...
    def count_buckets(
        self, texts: Texts, chosen: _Int64s, counts: _Uint32s, secret_counts: _Uint32s, /
    ) -> None:
        """Add to each bucket's count the chosen texts that have it. Threads may share counts."""
    def measure_coverage(self, texts: Texts, /) -> _Floats:
        """Return [texts, 2]: the fraction that is known, by words with letters and by all words."""

class SignatureIndex:
    """Finds similar MinHash signatures. See classifier/signatures.h."""

    def __init__(self, signatures: _Uint16s, slots: _Uint32s, /) -> None: ...
    def best_agreements(self, queries: _Uint16s, /) -> _Int32s:
        """Return in how many positions each query agrees with the closest indexed row."""
    def add(self, first: int, end: int, min_agreement: int, /) -> _Int64s:
        """Index a range of rows, and return for each the row that it copies, or else itself."""

class StringList:
    """The strings of some texts, for a SecretFinder to count."""

class SecretFinder:
    """Finds strings that may be passwords or keys. See classifier/secret_finder.h."""

    def __init__(self, alphabet: Alphabet, /) -> None: ...
    def list_strings(self, texts: Texts, first: int, groups: _Uint32s, /) -> StringList:
        """Return the strings of len(groups) texts. Threads may call it, even during `count`."""
    def count(self, strings: StringList, /) -> None:
        """Note those strings. All the texts' must be counted before any text is marked."""
    def mark(self, texts: Texts, first: int, end: int, /) -> tuple[_Bytes, _Int64s]:
        """Return a range of texts with their possible secrets marked, and where each text ends."""

class ProductTable:
    """A fastText table under product quantisation. See tables/product_table.h."""

    def __init__(
        self,
        dim: int,
        part_width: int,
        codes: _Bytes,
        centroids: _Floats,
        norm_codes: _Bytes,
        norms: _Floats,
        /,
    ) -> None: ...
    def decompress(self) -> _Floats: ...

class Classifier:
    """A trained classifier, which threads may share. See classifier/classifier.h."""

    dim: int

    def __init__(
        self,
        *,
        dictionary: Dictionary,
        input_table: _Tiers | ProductTable,
        dim: int,
        embedding_dim: int,
        vectors: _Array,
        biases: _Array,
        output_kind: int,
        children: _MaybeEmpty,
        competition: float,
        knots: _MaybeEmpty,
        knot_logits: _MaybeEmpty,
        full_coverage: _MaybeEmpty,
        counts_symbols: _MaybeEmpty,
    ) -> None: ...

class Predictor:
    """Runs a classifier in one thread."""

    def __init__(self, classifier: Classifier, /) -> None: ...
    def predict(
        self, texts: Texts, embeddings: _MaybeEmpty, top: int, /
    ) -> tuple[_Int32s, _Floats]:
        """Return the likeliest labels and their probabilities, both as [texts, top]."""
    def predict_names(
        self, texts: Texts, embeddings: _MaybeEmpty, top: int, names: list[str], /
    ) -> list[list[tuple[str, float]]]:
        """Return each text's likeliest labels, by name, each with its probability."""
    def probabilities(self, texts: Texts, embeddings: _MaybeEmpty, label: int, /) -> _Floats:
        """Return one label's probability for each text."""
    def scores(self, texts: Texts, embeddings: _MaybeEmpty, /) -> tuple[_Floats, _Floats]:
        """Return the [texts, labels] scores, and how far each text is trusted, from 0 to 1."""

class LabelModel:
    """Trains a classifier in place. Threads may share it. See classifier/label_learner.h."""

    def __init__(
        self,
        *,
        dictionary: Dictionary,
        texts: Texts,
        labels: _Array,
        label_offsets: _Array,
        dim: int | None,
        batch_size: int,
        objective: int,
        are_exclusive: bool,
        dropout: float,
        output_rate: float,
        feature_table: _Array,
        label_vectors: _Array,
        label_biases: _Array,
        gradient_squares: _Array,
        row_rates: _Array,
        log_noise_probs: _Array,
        may_learn_secrets: _Array,
    ) -> None: ...
    def learn(
        self, chosen: _Int64s, noise: _MaybeEmpty, learning_rate: float, seed: int, /
    ) -> float:
        """Learn from the texts with the chosen indices, and return their summed loss."""
