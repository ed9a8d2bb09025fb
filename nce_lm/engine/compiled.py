"""The backend for a CPU: lays a model out for the machine code, and shares work among threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Context
from nce_lm.engine.backend import FOREIGN_STATE, Answers, Backend, Parts, State, Step, Way
from nce_lm.errors import NceLmError
from nce_lm.native import layout
from nce_lm.native.building import SCORER, Run, machine_code, records_of
from nce_lm.native.layout import (
    CHUNK,
    GATE_WIDTH,
    PADDING,
    PANEL,
    Job,
    Weights,
    aligned,
    cell_of,
    padded,
)
from nce_lm.ngrams.evidence import Found
from nce_lm.ngrams.trie import Trie
from nce_lm.stored.exported import tiers_of, unpacked_weights
from nce_lm.stored.tensors import MISMATCH
from nce_lm.system import checksum_of
from nce_lm.text.encoding import EncodedText
from nce_lm.workers import batched_by_size, cached_property

ARCHITECTURES = "lstm", "log-bilinear"

_SHORT_TEXT_BYTES = 1 << 14
_PREPARED_WORDS, _PREPARED_BYTES = 4096, 8 << 20
# In multiplications: less is not worth a thread, and more would keep Ctrl-C waiting.
_LEAST_WORK, _MOST_WORK = 3e7, 2e10
_MOST_TOKENS = 1 << 18  # at once, for each thread
_LEAST_BYTES = 1 << 16  # for a thread to number

Item = TypeVar("Item")
Result = TypeVar("Result")
Floats = NDArray[np.float32]
# A log-probability, the tokens and the unknown words, and each token's log-probability as float64.
Figures = tuple[float, int, int, bytes | bytearray]


class Compiled(Backend):
    """Tables and counts are read where they are mapped. Only the small matrices are copied."""

    def __init__(self, parts: Parts, threads: int) -> None:
        """Raises ValueError if the parts do not fit each other."""
        config, vocabulary = parts.config, parts.vocabulary
        assert config.dim
        self.reach, self._parts, self._threads = config.span, parts, threads
        self._kept: list[NDArray[Any]] = []  # whatever the records point to
        self._ways: dict[Way, Weights] = {}
        self._idle: dict[Way, list[_Worker]] = {}
        self._weights = weights = Weights(dim=config.dim, width=padded(config.dim))
        weights.size, weights.end_id = len(vocabulary), vocabulary.end_id
        weights.unk_id = vocabulary.unk_id
        self._lay_out_spellings()
        self._unused = {name.partition("/")[0] for name in parts.weights}
        self._lay_out_tables()
        if config.arch == "lstm":
            self._lay_out_lstm()
        else:
            self._lay_out_log_bilinear()
        if config.ngrams:
            self._lay_out_gate(config.ngrams)
        if self._unused:
            raise ValueError(MISMATCH)
        weights.latest = max(weights.order - 1, weights.span, 1)
        # A state is the LSTM's memory, the latest words, and a mark of whose it is.
        bias = parts.weights["network.projection.bias"].tobytes()
        self._mark = bytes.fromhex(checksum_of([vocabulary.table, bias]))
        latest = np.full(weights.latest, weights.end_id, np.int32).tobytes()
        self.start = bytes(8 * weights.layers * weights.width) + latest + self._mark
        self._run = machine_code(SCORER)
        worker = _Worker(weights)
        for worker.job.task in (layout.INDEX, layout.PREPARE):
            self._run(*worker.records, b"", 0)

    def answers(
        self, text: EncodedText, way: Way, context: Context = "line", found: Found | None = None
    ) -> Iterator[Answers]:
        weights, ids = self._weights_for(way), np.ascontiguousarray(text.ids, np.int32)
        work = self.work(way)
        threads = int(min(self._threads, 1 + len(ids) * work / _LEAST_WORK))
        idle = self._idle.setdefault(way, [])
        workers = [_one_of(idle, _Worker, weights) for _ in range(threads)]
        stride = threads * padded(int(min(_MOST_WORK / work + 1, _MOST_TOKENS)), CHUNK)

        def histories(crew: list[_Worker], edges: list[int]) -> Iterator[Answers]:
            for history, end in pairwise(edges):
                for worker in crew:
                    worker.job.history, worker.job.done = history if context == "stream" else -1, 0
                for first in range(history, end, stride):
                    yield self._stretch(crew, ids, slice(first, min(first + stride, end)), found)

        edges = [*(text.documents.tolist() if context == "stream" else [0]), len(ids)]
        for spans in batched_by_size(pairwise(edges), lambda x: x[1] - x[0], stride):
            some = [spans[0][0], *(end for _, end in spans)]
            if max(np.diff(some)) * 2 * threads > some[-1] - some[0]:
                yield from histories(workers, some)
                continue
            # Short histories are shared out whole.
            cuts = np.searchsorted(some, np.linspace(some[0], some[-1], threads + 1))
            shares = zip(workers, pairwise(cuts), strict=True)
            tasks = [histories([worker], some[a : b + 1]) for worker, (a, b) in shares]
            yield from chain.from_iterable(_side_by_side(list, tasks))
        idle += workers

    def stepper(self, way: Way) -> Step:
        weights, start, mark = self._weights_for(way), self.start, self._mark
        size, end_id, idle = len(start), weights.end_id, list[_StepWorker]()
        is_hashed = weights.order and not weights.levels

        def step(state: State, word: int) -> tuple[float, State, int]:
            if not (type(state) is bytes and len(state) == size and state.endswith(mark)):
                raise NceLmError(FOREIGN_STATE)
            try:  # `_one_of`, but a call would be a tenth of the time
                worker = idle.pop()
            except IndexError:
                worker = _StepWorker(weights, start, self._run)
            if is_hashed:
                worker.give(self._found_after(state, word))
            worker.run(state, word)
            job = worker.job
            result = job.total, start if word == end_id else worker.state(), job.matched
            idle.append(worker)
            return result

        return step

    def next_log_probs(self, state: State) -> Floats:
        """The machine code gives the hidden vector and the gate's logits."""
        weights, counts = self._weights_for(Way("mean")), self._parts.counts
        worker, found = _StepWorker(weights, self.start, self._run), None
        if counts:
            worker.give(found := self._found_after(state, 0))
        worker.run(state, 0)
        vectors, offsets = self._output_table
        scores = vectors @ worker.room("hidden")[: weights.dim] + offsets
        scores -= scores.max()
        scores -= np.log(np.exp(scores).sum(dtype=np.float64))
        if not (counts and found):
            return scores
        exists = np.concatenate([[True], (found.total > found.kinds)[:, 0], found.kinds[:, 0] > 0])
        logits = np.where(exists, worker.room("logits")[::PANEL][: len(exists)], -np.inf)
        logits -= np.logaddexp.reduce(logits)
        counted = counts.spread(found, np.exp(logits[None, 1:]))[0]
        scores += logits[0]
        seen = np.flatnonzero(counted)
        scores[seen] = np.logaddexp(scores[seen], np.log(counted[seen]))
        return scores

    @cached_property
    def _output_table(self) -> tuple[Floats, Floats]:
        weights = unpacked_weights(self._parts.weights, self._parts.vocabulary.unigram())
        return weights.get("untied_words.weight", weights["words.weight"]), weights["log_unigram"]

    def _found_after(self, state: State, word: int) -> Found:
        assert self._parts.counts
        latest = np.frombuffer(state[: -len(self._mark)], np.int32)[-self._weights.latest :]
        return self._parts.counts.look_up_after(latest.tolist(), word, self._weights.unk_id)

    def work(self, way: Way) -> int:
        """For a token, in multiplications or as long as they take."""
        weights = self._weights_for(way)
        squares = 10 * weights.layers + weights.span
        return int(weights.width * (squares * weights.width + weights.terms) + 10_000)

    def numbered(self, text: bytes) -> NDArray[np.int32]:
        """The ids of clean text's words, as the whitespace tokenizer finds them."""

        def number(piece: bytes) -> NDArray[np.int32]:
            ids, room = np.empty(len(piece), np.int32), np.empty(4 * CHUNK, np.int64)
            job = Job(task=layout.NUMBER, ids=cell_of(ids), searches=cell_of(room))
            self._run(*records_of(self._weights, job), piece + PADDING, len(piece))
            return ids[: job.tokens]

        shares = min(self._threads, 1 + len(text) // _LEAST_BYTES)
        cuts = {text.find(b"\n", len(text) * share // shares) + 1 for share in range(1, shares)}
        pieces = [text[a:b] for a, b in pairwise(sorted({0, *cuts, len(text)}))]
        return np.concatenate(_side_by_side(number, pieces))

    def for_short_texts(self, way: Way) -> Callable[[bytes], Figures | None] | None:
        """A function that scores clean text in one call. It gives None for one that is too long."""
        if self._weights.order and not self._weights.levels:
            return None
        weights, run, idle = self._weights_for(way), self._run, list[_ShortWorker]()

        def score(text: bytes) -> Figures | None:
            if (length := len(text)) > _SHORT_TEXT_BYTES:
                return None
            job = (worker := _one_of(idle, _ShortWorker, weights)).job
            run(*worker.records, text + PADDING, length)
            figures = job.total, (tokens := job.tokens), job.oov, worker.log_probs[: 8 * tokens]
            idle.append(worker)
            return figures

        return score

    def _stretch(
        self, workers: list["_Worker"], ids: NDArray[np.int32], places: slice, found: Found | None
    ) -> Answers:
        count, counts, given = places.stop - places.start, self._parts.counts, None
        log_probs, (log_zs, reliances) = np.empty(count), np.empty((2, count), np.float32)
        longest = np.zeros(count, np.int32)
        if found:
            given = np.array([array[:, places] for array in found]).T.copy()
        elif counts and not self._weights.levels:
            wanted = np.arange(places.start, places.stop)
            given = np.array(counts.look_up_places(ids, wanted, self._weights.unk_id)).T.copy()

        def score(share: int) -> None:
            job = workers[share].job
            first, last = (count * x // len(workers) for x in (share, share + 1))
            job.task, job.ids = layout.SCORE, cell_of(ids)
            job.first, job.last = places.start + first, places.start + last
            job.found = 0 if given is None else cell_of(given[first:])
            job.log_probs, job.log_zs, job.reliances, job.longest = (
                cell_of(array[first:]) for array in (log_probs, log_zs, reliances, longest)
            )
            self._run(*workers[share].records, b"", 0)

        _side_by_side(score, range(len(workers)))
        return Answers(places, log_probs, log_zs, reliances, longest)

    def _weights_for(self, way: Way) -> Weights:
        if way in self._ways:
            return self._ways[way]
        weights, head = Weights.from_buffer_copy(self._weights), self._parts.head
        weights.log_z = getattr(layout, way.log_z.upper())
        weights.spells, weights.constant = way.spells, way.constant
        if way.log_z == "exact":
            weights.terms = weights.size
        elif way.log_z == "shortlist":
            factors = self._parts.shortlist(way.shortlist_size)
            words = np.flatnonzero(factors).astype(np.int32)
            weights.listed = self._cell(np.append(words, np.log(factors[words]).view(np.int32)))
            weights.terms, weights.list_weights = len(words), self._cell(factors)
        elif way.log_z == "learnt":
            assert head
            weights.terms = len(head["offsets"])
            weights.head = self._matrix(self._wide(head["vectors"]), head["offsets"][:, None])
        return self._ways.setdefault(way, weights)

    def _lay_out_spellings(self) -> None:
        weights, respellings = self._weights, self._parts.vocabulary.respellings
        table = self._parts.vocabulary.table + "".join(f"{x}\t\n" for x in respellings).encode()
        weights.spellings = self._address(np.frombuffer(table + PADDING, np.uint8))
        weights.spellings_length, weights.respelling_count = len(table), len(respellings)
        weights.respellings = self._cell(np.array([*respellings.values()], np.int64))
        weights.byte_rows, weights.byte_log_probs = map(self._cell, self._parts.vocabulary.spelling)
        weights.slot_count = 3 * (weights.size + len(respellings)) // 2 + 1
        weights.slots = self._cell(np.zeros(weights.slot_count, np.int64))

    def _lay_out_tables(self) -> None:
        weights, parts = self._weights, self._parts
        weights.input_table = weights.output_table = self._table("words.weight")
        if not parts.config.tied:
            weights.output_table = self._table("untied_words.weight")
        if "log_unigram" in parts.weights:
            weights.log_unigram = self._cell(self._weight("log_unigram", weights.size))
        else:
            weights.log_unigram = self._cell(np.log(parts.vocabulary.unigram()).astype(np.float32))
        weights.gamma = float(self._weight("gamma"))

    def _table(self, name: str) -> int:
        """Its tiers, and then a row that says where the last one ends."""
        tiers, dim, first = tiers_of(self._parts.weights, name), self._weights.dim, 0
        rows = np.zeros((len(tiers) + 1, layout.TIER_FIELDS), np.int64)
        for row, (tier, bits) in zip(rows, tiers, strict=False):
            size, count = -(-dim * bits // 8), len(tier["codes"])
            codes = _shaped(tier["codes"].view(np.uint8), count, size)
            row[: layout.SCALES] = first, bits, self._address(codes), size
            if bits < 32:
                row[layout.CENTRE] = self._cell(_floats(tier["mean"], dim))
            if 0 < bits < 32:
                row[layout.SCALES] = self._cell(_floats(tier["scales"], count))
            first += count
        if first != self._weights.size:
            raise ValueError(MISMATCH)
        rows[-1, layout.FIRST] = first
        self._unused.discard(name)
        return self._cell(rows)

    def _lay_out_lstm(self) -> None:
        weights = self._weights
        dim, width, weights.layers = weights.dim, weights.width, self._parts.config.layers
        scales = np.array([-1, -1, -2, -1], np.float32)[:, None]  # a sigmoid or a tanh follows

        def gates(layer: int, name: str, *depth: int) -> Floats:
            """Transposed, with each of the four a width wide."""
            array = self._weight(f"network.layers.{layer}.{name}", 4 * dim, *depth)
            return self._wide(scales * array.T.reshape(-1, 4, dim)).reshape(-1, 4 * width)

        projection = self._wide(self._weight("network.projection.weight", dim, 2 * dim).T)
        bias, layers = (
            self._wide(self._weight("network.projection.bias", dim)),
            range(weights.layers),
        )
        inputs = [np.hstack([gates(x, "input_weight", dim), projection[:dim]]) for x in layers]
        weights.inputs = self._panels(*inputs)
        weights.inputs_start = self._cell(np.pad(bias, (4 * width, 0)))
        weights.recurrent = self._panels(*(gates(x, "hidden_weight", dim) for x in layers))
        weights.recurrent_start = self._matrix(*(gates(x, "bias") for x in layers))
        weights.projection = self._panels(projection[dim:])
        weights.prepared_count = min(weights.size, _PREPARED_WORDS, _PREPARED_BYTES // (20 * width))
        self._kept.append(prepared := aligned(weights.prepared_count * 5 * width))
        weights.prepared = cell_of(prepared)

    def _lay_out_log_bilinear(self) -> None:
        weights = self._weights
        dim, weights.span = weights.dim, self._parts.config.span
        projection = self._weight("network.projection.weight", dim, weights.span * dim)
        weights.projection = self._panels(*np.split(self._wide(projection.T), weights.span))
        weights.projection_start = self._cell(
            self._wide(self._weight("network.projection.bias", dim))
        )

    def _lay_out_gate(self, order: int) -> None:
        """Biases and corrections become columns, which meet rows of ones and zeros."""
        weights, counts, lengths, parts = (
            self._weights,
            self._parts.counts,
            order - 1,
            2 * order - 1,
        )
        weights.order = order
        weights.levels = self._cell(counts.levels) if isinstance(counts, Trie) else 0
        weights.gate_inner = self._matrix(
            self._wide(self._weight("gate.of_hidden.weight", GATE_WIDTH, weights.dim)),
            self._weight("gate.of_counts.bias", GATE_WIDTH)[:, None],
            self._weight("gate.of_counts.weight", GATE_WIDTH, 3 * lengths),
        )
        sharpness, bias = self._weight("gate.sharpness"), self._weight("gate.output.bias", parts)
        weights.gate_output = self._matrix(
            sharpness * self._weight("gate.output.weight", parts, GATE_WIDTH),
            (sharpness * bias + self._weight("gate.corrections", order, parts)).T,
            sharpness * np.eye(parts, lengths, -order, np.float32),
        )

    def _weight(self, name: str, *shape: int) -> Floats:
        if name not in self._parts.weights:
            raise ValueError(MISMATCH)
        self._unused.discard(name)
        return _floats(self._parts.weights[name], *shape)

    def _wide(self, array: Floats) -> Floats:
        """With zeros from the dimension to the width."""
        return _padded_to(self._weights.width, array)

    def _panels(self, *matrices: Floats) -> int:
        columns = padded(matrices[0].shape[1], PANEL)
        panels = _padded_to(columns, np.array(matrices)).reshape(
            len(matrices), -1, columns // PANEL, PANEL
        )
        self._kept.append(memory := aligned(panels.size))
        memory[:] = panels.swapaxes(1, 2).ravel()
        return cell_of(memory)

    def _matrix(self, *side_by_side: Floats) -> int:
        return self._cell(np.hstack(side_by_side).astype(np.float32))

    def _address(self, array: NDArray[Any]) -> int:
        self._kept.append(array := np.ascontiguousarray(array))
        return array.ctypes.data

    def _cell(self, array: NDArray[Any]) -> int:
        return self._address(np.require(array, requirements="A")) // 4


class _Worker:
    """A job with its room."""

    def __init__(self, weights: Weights) -> None:
        sizes = {name: padded(size) for name, size in layout.room_of(weights).items()}
        self.job, self._room, self._weights = Job(), aligned(sum(sizes.values())), weights
        self.records, cell = records_of(weights, self.job), cell_of(self._room)
        for name, size in sizes.items():
            setattr(self.job, name, cell)
            cell += size

    def room(self, name: str) -> Floats:
        return self._room[getattr(self.job, name) - cell_of(self._room) :]


class _StepWorker(_Worker):
    def __init__(self, weights: Weights, start: bytes, run: Run) -> None:
        super().__init__(weights)
        self.run = partial(run, *self.records)
        job, self._arrays = self.job, np.empty((4, padded(weights.latest + 1)), np.int32)
        job.task, job.history, job.matched = layout.STEP, -1, 1
        job.ids, job.log_probs, job.log_zs, job.reliances = map(cell_of, self._arrays)
        state = np.frombuffer(start, np.int32).copy()
        job.state, self.state = cell_of(state), state.data.tobytes

    def give(self, found: Found) -> None:
        self._found = np.array(found).T.copy()
        self.job.found = cell_of(self._found)


class _ShortWorker(_Worker):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        job, self._arrays = self.job, np.empty((3, _SHORT_TEXT_BYTES), np.int32)
        job.task, job.history, self.log_probs = (
            layout.SCORE_TEXT,
            -1,
            bytearray(8 * _SHORT_TEXT_BYTES),
        )
        job.ids, job.log_zs, job.reliances = map(cell_of, self._arrays)
        job.log_probs = cell_of(np.frombuffer(self.log_probs))


def _one_of(idle: list[Item], make: Callable[[Weights], Item], weights: Weights) -> Item:
    try:  # with no lock, which a fork could leave held
        return idle.pop()
    except IndexError:
        return make(weights)


def _side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """A thread for each. None outlives the call, so a fork never finds a pool without its own."""
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(len(items) - 1) as pool:
        others = pool.map(work, items[1:])
        return [work(items[0]), *others]


def _padded_to(width: int, array: Floats) -> Floats:
    wide = np.zeros((*array.shape[:-1], width), np.float32)
    wide[..., : array.shape[-1]] = array
    return wide


def _floats(array: NDArray[Any], *shape: int) -> Floats:
    return _shaped(array, *shape).astype(np.float32, copy=False)


def _shaped(array: NDArray[Any], *shape: int) -> NDArray[Any]:
    if array.shape != shape:
        raise ValueError(MISMATCH)
    return array
