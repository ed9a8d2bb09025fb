"""The backend for a CPU: hands a model to the core, and shares the work among threads."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids
from nce_lm.base.system import checksum_of
from nce_lm.base.workers import batched_by_size, cached_property, side_by_side
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import (
    Advance,
    LogZMethod,
    Network,
    Parts,
    Softmax,
    State,
    Step,
    TokenScores,
)
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.storage.quantisation import dequantise_weights, table_tiers
from nce_lm.storage.tensors import MISMATCH, Arrays
from nce_lm.text.encoded_text import EncodedText

ARCHITECTURES = "lstm", "log-bilinear"

# In multiplications: less is not worth a thread, and more would keep Ctrl-C waiting.
_LEAST_WORK, _MOST_WORK = 3e7, 2e10
_CHUNK, _MOST_CHUNKS = 256, 1024  # tokens that the core takes together; and those for a thread

Result = TypeVar("Result")
# A log-probability, the tokens and the unknown words, and each token's log-probability as float64.
Figures = tuple[float, int, int, bytes]


class Compiled(Network):
    """Tables and counts are read where they are mapped. Only the small matrices are copied."""

    def __init__(self, parts: Parts, threads: int, in_fp32: bool = True) -> None:
        """Raises ValueError or LookupError if the parts do not fit each other. Unless `in_fp32`,
        the products are in int8 where ln Z is only learnt, which errs far more.
        """
        (config, vocabulary), counts = parts[:2], parts.counts
        self.parts, self.reach, self._threads = parts, config.span, threads
        self._in_fp32 = in_fp32
        weights = {x: y.astype(np.float32) for x, y in parts.weights.items() if "words." not in x}
        if "log_unigram" not in weights:
            weights["log_unigram"] = np.log(vocabulary.unigram()).astype(np.float32)
        if "gate.sharpness" in weights and not config.ngrams:
            raise ValueError(MISMATCH)
        self._model = core.Model(
            weights=weights,
            input_table=_tiers(parts.weights, "words.weight"),
            output_table=_tiers(parts.weights, "untied_" * (not config.tied) + "words.weight"),
            trie=counts and counts.core,
            size=len(vocabulary),
            dim=config.dim,
            layers=config.layers if config.arch == "lstm" else 0,
            span=0 if config.arch == "lstm" else config.span,
            end_id=vocabulary.end_id,
            unk_id=vocabulary.unk_id,
        )
        self._mark = int(
            checksum_of([vocabulary.table, weights["network.projection.bias"].data]), 16
        )
        self._methods: dict[LogZMethod, tuple[core.Normaliser, list[core.Scorer]]] = {}

    @cached_property
    def start(self) -> State:
        return core.Stepper(self._prepared(LogZMethod("mean"))[0], self._mark).start()

    def answers(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        found: Matches | None = None,
    ) -> Iterator[TokenScores]:
        def answered(
            scorers: list[core.Scorer], ids: Ids, places: slice, history: int
        ) -> TokenScores:
            given = found and Matches._make(array[:, places] for array in found)
            answers = TokenScores.empty(places)
            rows = np.array(given).T.copy() if given else np.zeros(0, np.int64)
            _score(scorers, ids, places.start, history, [rows, *answers[1:], answers.log_zs[:0]])
            return answers

        return self._in_stretches(
            text, self._prepared(method), self.work(method), context, answered
        )

    def softmax(self, text: EncodedText, method: LogZMethod, context: Context = "line") -> Softmax:
        count, none = len(text.ids), np.zeros(0, np.float32)
        hidden = np.empty((count, self.parts.config.dim or 0), np.float32)
        result = Softmax(hidden, np.empty(count), np.empty(count, np.float32))

        def fill(scorers: list[core.Scorer], ids: Ids, places: slice, history: int) -> None:
            own = result.log_probs[places], result.log_zs[places], none, none.view(np.int32)
            _score(scorers, ids, places.start, history, [none.view(np.int64), *own, hidden[places]])

        [
            *self._in_stretches(
                text, (self._normaliser(method), []), self.work(method), context, fill
            )
        ]
        return result

    def stepper(self, method: LogZMethod) -> Step:
        return core.Stepper(self._prepared(method)[0], self._mark).step

    def unpacked(self, state: State) -> tuple[Ids, Floats]:
        if not (
            isinstance(state, bytes)
            and (len(state), state[-8:]) == (len(self.start), self.start[-8:])
        ):
            raise ValueError(MISMATCH)
        memory = np.frombuffer(state, np.float32, self._reader.memory_size)
        latest = np.frombuffer(state, np.int32, self._reader.latest_words, memory.nbytes)
        return latest[None], memory[None].copy()

    def next_log_probs(self, states: Sequence[State]) -> Floats:
        latest, memory = map(np.concatenate, zip(*map(self.unpacked, states), strict=True))
        return self.distributions(self.read(latest, memory)[0], latest)

    def distributions(self, hidden: Floats, latest: Ids) -> Floats:
        normaliser, idle = self._prepared(LogZMethod("mean"))
        scorer, out = (
            _one_of(normaliser, idle),
            np.empty((len(hidden), len(self.parts.vocabulary)), np.float32),
        )
        scorer.distributions(
            self._output_layer, hidden, latest[:, -scorer.latest_words :].astype(np.int32), out
        )
        idle.append(scorer)
        return out

    def read(self, latest: Ids, memory: Any) -> tuple[Floats, Any]:
        scorer, rows = _one_of(*(prepared := self._prepared(LogZMethod("mean")))), len(latest)
        memory = np.zeros((rows, scorer.memory_size), np.float32) if memory is None else memory
        hidden = scorer.read(latest[:, -scorer.latest_words :].astype(np.int32), memory, rows)
        prepared[1].append(scorer)
        return hidden.reshape(rows, -1), memory

    @cached_property
    def weights(self) -> Arrays:
        return dequantise_weights(self.parts.weights, self.parts.vocabulary.unigram())

    def work(self, method: LogZMethod) -> int:
        """For a token, in multiplications or as long as they take."""
        config, vocabulary, _, _, head, _ = self.parts
        terms = {"exact": len(vocabulary), "learnt": len(head["offsets"]) if head else 0}
        width, squares = max(config.dim or 0, core.LINE), config.span or 10 * (config.layers or 1)
        return width * (squares * width + terms.get(method.log_z, method.shortlist_size)) + 10_000

    def for_short_texts(self, method: LogZMethod) -> Callable[[bytes | Ids], Figures]:
        """A function that scores ids in one call, or clean text whose words are its tokens."""
        (normaliser, idle), lexicon = self._prepared(method), self.parts.vocabulary.lexicon

        def score(text: bytes | Ids) -> Figures:
            scorer = _one_of(normaliser, idle)
            figures = (
                scorer.score_text(lexicon, text)
                if isinstance(text, bytes)
                else scorer.score_ids(text)
            )
            idle.append(scorer)
            return figures

        return score

    def by_word(self, method: LogZMethod, otherwise: Advance) -> Advance:
        """For words that are its tokens. Any other is left to that function."""
        stepper = core.Stepper(self._prepared(method)[0], self._mark)
        return partial(stepper.advance, self.parts.vocabulary.lexicon, otherwise)

    def _in_stretches(
        self,
        text: EncodedText,
        prepared: tuple[core.Normaliser, list[core.Scorer]],
        work: int,
        context: Context,
        score: Callable[[list[core.Scorer], Ids, slice, int], Result],
    ) -> Iterator[Result]:
        ids = np.ascontiguousarray(text.ids, np.int32)
        threads = int(min(self._threads, 1 + len(ids) * work / _LEAST_WORK))
        scorers = [_one_of(*prepared) for _ in range(threads)]
        stride = threads * _CHUNK * min(math.ceil(_MOST_WORK / work / _CHUNK), _MOST_CHUNKS)

        def histories(team: list[core.Scorer], edges: list[int]) -> Iterator[Result]:
            for history, end in pairwise(edges):
                for first in range(history, end, stride):
                    places = slice(first, min(first + stride, end))
                    yield score(team, ids, places, history if context == "stream" else -1)

        edges = [*(text.documents.tolist() if context == "stream" else [0]), len(ids)]
        for spans in batched_by_size(pairwise(edges), lambda x: x[1] - x[0], stride):
            some = [spans[0][0], *(end for _, end in spans)]
            if max(np.diff(some)) * 2 * threads > some[-1] - some[0]:
                yield from histories(scorers, some)
                continue
            # Short histories are shared out whole.
            cuts = np.searchsorted(some, np.linspace(some[0], some[-1], threads + 1))
            shares = zip(scorers, pairwise(cuts), strict=True)
            tasks = [histories([scorer], some[a : b + 1]) for scorer, (a, b) in shares]
            yield from chain.from_iterable(side_by_side(list, tasks))
        prepared[1].extend(scorers)

    @cached_property
    def _output_layer(self) -> core.Weights:
        return self._model.output_layer()

    @cached_property
    def _reader(self) -> core.Scorer:
        return core.Scorer(self._prepared(LogZMethod("mean"))[0])

    def _prepared(self, method: LogZMethod) -> tuple[core.Normaliser, list[core.Scorer]]:
        """With the scorers that are idle."""
        return self._methods.get(method) or self._methods.setdefault(
            method, (self._normaliser(method), [])
        )

    def _normaliser(self, method: LogZMethod) -> core.Normaliser:
        make, head = partial(core.Normaliser, self._model), self.parts.head
        if method.log_z == "learnt" and head:
            vectors, offsets = (np.ascontiguousarray(head[x]) for x in ("vectors", "offsets"))
            is_exact = self._in_fp32 or len(offsets) >= len(self.parts.vocabulary)
            return make(vectors, offsets, (), math.nan, method.spells, not is_exact)
        shortlist = self.parts.shortlist(method) if method.log_z == "shortlist" else ()
        constant = method.constant if method.log_z == "mean" else math.nan
        return make((), (), shortlist, constant, method.spells, False)


def _tiers(weights: Arrays, name: str) -> list[tuple[object, ...]]:
    return [
        (len(x["codes"]), bits, x["codes"].view(np.uint8), x.get("scales", ()), x.get("mean", ()))
        for x, bits in table_tiers(weights, name)
    ]


def _score(
    scorers: list[core.Scorer], ids: Ids, first: int, history: int, arrays: list[Array]
) -> None:
    """The `arrays` are what the counts say and then the results, by token. Some may be empty."""

    def score(share: int) -> None:
        start, stop = (len(arrays[1]) * x // len(scorers) for x in (share, share + 1))
        own = (array[start:stop] for array in arrays)
        scorers[share].score(ids, first + start, history, first > max(history, 0), *own)

    side_by_side(score, range(len(scorers)))


def _one_of(normaliser: core.Normaliser, idle: list[core.Scorer]) -> core.Scorer:
    try:  # with no lock, which a fork could leave held
        return idle.pop()
    except IndexError:
        return core.Scorer(normaliser)
