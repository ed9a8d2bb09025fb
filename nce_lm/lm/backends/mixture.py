"""A mixture of whole models, whose vocabularies may differ.

Its vocabulary has the words of all. A part's `<unk>` stands for those that the part lacks and for
those that all lack, and its probability is shared out among them by their frequencies. So every
part sums to one over the same words, and so does the mixture.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np

from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.base.errors import ConfigError, suggest
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import Context, LogZ
from nce_lm.lm.backends.base import (
    FOREIGN_STATE,
    Backend,
    LogZMethod,
    Parts,
    State,
    Step,
    TokenScores,
    in_order,
)
from nce_lm.lm.backends.kenlm_file import Foreign
from nce_lm.lm.loading import open_member
from nce_lm.lm.ngrams.counts import Matches
from nce_lm.lm.scoring.leave_one_out import AsNew
from nce_lm.lm.scoring.scorer import Engine
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.vocabulary import Vocabulary

Member = Engine | Foreign

_STRETCH_TOKENS = 1 << 15


def vocabulary_of(member: Member) -> Vocabulary:
    return member.vocabulary if isinstance(member, Foreign) else member.run.vocabulary


def joint_vocabulary(members: Sequence[Member], unk: str) -> Vocabulary:
    """A word's frequency is the mean over the parts that have it."""
    shares: dict[str, list[float]] = {}
    for own in map(vocabulary_of, members):
        for word, share in zip(own.words, own.unigram().tolist(), strict=True):
            shares.setdefault(unk if word == own.unk else word, []).append(share)
    means = {word: sum(each) / len(each) for word, each in shares.items()}
    # KenLM's <unk> is any one unseen word, and ours is all of them.
    own_ones = [vocabulary_of(x) for x in members if isinstance(x, Engine)]
    means[unk] = min((x.unigram()[x.unk_id] for x in own_ones), default=means[unk])
    folded = max((x.folded for x in own_ones), default=0)
    return Vocabulary.of_shares([*means], np.array([*means.values()]), unk, folded)


class Widened(Backend):
    """A part, over the mixture's vocabulary. It is given no unknown word."""

    def __init__(self, member: Member, joint: Vocabulary, *, steps: bool = False) -> None:
        self._member, own = member, vocabulary_of(member)
        if isinstance(member, Foreign):
            self._backend: Backend = member
        else:
            self._backend = member.stepping_backend if steps else member.backend
        self._methods: dict[LogZMethod, LogZMethod] = {}
        self.start, self.reach = self._backend.start, self._backend.reach
        self.ids = own.known(joint.places_in(own))
        shares = np.where(self.ids == own.unk_id, joint.unigram(), 0)
        self.log_shares = np.log(np.where(shares, shares / shares.sum(), 1))

    def answers(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        found: Matches | None = None,
    ) -> Iterator[TokenScores]:
        own = EncodedText(self.ids[text.ids], text.documents, text.byte_count)
        answers = self._backend.answers(own, self._own(method), context)
        whole = in_order(self._backend, answers, len(text.ids))
        yield whole._replace(log_probs=whole.log_probs + self.log_shares[text.ids])

    def leaving_out(self, method: LogZMethod, context: Context) -> AsNew:
        member = self._member
        own = isinstance(member, Engine) and member.leaving_out(self._own(method), context, False)

        def as_new(ids: Ids, record_ends: Indices, documents: Indices) -> Doubles:
            if not own:
                return next(self.answers(EncodedText(ids, documents, 0), method, context)).log_probs
            return np.asarray(own(self.ids[ids], record_ends, documents) + self.log_shares[ids])

        return as_new

    def stepper(self, method: LogZMethod) -> Step:
        own, ids, log_shares = self._backend.stepper(self._own(method)), self.ids, self.log_shares

        def step(state: State, word: int) -> tuple[float, State, int]:
            log_prob, state, matched = own(state, ids.item(word))
            return log_prob + log_shares.item(word), state, matched

        return step

    def next_log_probs(self, states: Sequence[State]) -> Doubles:
        return np.asarray(self._backend.next_log_probs(states)[:, self.ids] + self.log_shares)

    def _own(self, method: LogZMethod) -> LogZMethod:
        if isinstance(member := self._member, Foreign):
            return method
        if method not in self._methods:  # so that it warns only once
            name = member.default_log_z if method.log_z == "learnt" else method.log_z
            self._methods[method] = member.method(name, oov_penalty=False)
        return self._methods[method]


class Mixed(Backend):
    def __init__(self, parts: list[Widened], weights: Sequence[float], joint: Vocabulary) -> None:
        self.parts, self._joint = parts, joint
        with np.errstate(divide="ignore"):
            self._log_weights = np.log(weights)
        reaches = [part.reach for part in parts]
        self.reach = None if None in reaches else max(filter(None, reaches))
        self.start = tuple(part.start for part in parts)

    def answers(
        self,
        text: EncodedText,
        method: LogZMethod,
        context: Context = "line",
        found: Matches | None = None,
    ) -> Iterator[TokenScores]:
        for each in self.answers_of_parts(text, method, context):
            yield self.mixed(each)

    def answers_of_parts(
        self, text: EncodedText, method: LogZMethod, context: Context = "line"
    ) -> Iterator[list[TokenScores]]:
        """For some whole histories at a time."""
        edges = [*text.documents.tolist(), len(text.ids)]
        if context == "line":
            ends = np.flatnonzero(text.ids == self._joint.end_id) + 1
            edges = [0, *ends[np.diff(ends // _STRETCH_TOKENS, append=-1) != 0].tolist()]
        for first, last in pairwise(edges):
            ids = text.ids[first:last]
            stretch = EncodedText(self._joint.known(ids), np.zeros(1, np.int64), 0)
            spelling = method.spelling(ids)
            yield [
                some._replace(places=slice(first, last), log_probs=some.log_probs + spelling)
                for part in self.parts
                for some in part.answers(stretch, method, context)
            ]

    def mixed(self, each: list[TokenScores]) -> TokenScores:
        """The other figures are those of the part that knows the text best."""
        log_probs = self.mix([some.log_probs for some in each])
        return max(each, key=lambda x: x.log_probs.sum())._replace(log_probs=log_probs)

    def stepper(self, method: LogZMethod) -> Step:
        steps, unk_id = [part.stepper(method) for part in self.parts], self._joint.unk_id

        def step(state: State, word: int) -> tuple[float, State, int]:
            if not (isinstance(state, tuple) and len(state) == len(steps)):
                raise ValueError(FOREIGN_STATE)
            known = unk_id if word < 0 else word
            each = (own(x, known) for own, x in zip(steps, state, strict=True))
            log_probs, states, matched = zip(*each, strict=True)
            log_prob = self.mix(log_probs) + method.spelling(np.array(word, np.int32))
            return float(log_prob), states, max(matched)

        return step

    def next_log_probs(self, states: Sequence[State]) -> Doubles:
        each = zip(self.parts, zip(*states, strict=True), strict=True)
        return self.mix([part.next_log_probs(own) for part, own in each]).T

    def mix(self, log_probs: Sequence[Any]) -> Doubles:
        mixed: Doubles = np.logaddexp.reduce(np.transpose(log_probs) + self._log_weights, -1)
        return mixed


@dataclass(frozen=True)
class MixedEngine(Engine):
    """`--log-z` applies to each part. Under `learnt`, one that has no head uses its default."""

    @cached_property
    def members(self) -> list[Member]:
        members: list[Member] = []
        for entry in self.run.manifest["parts"]:
            with open_member(self.run, entry["file"]) as part:
                if isinstance(part, Path):
                    members.append(Foreign(part, str(self.run.path / part.name)))
                else:
                    parts = Parts.of(part)
                    members.append(Engine(part, parts, self.threads, self.runtime, self.in_fp32))
        return members

    def with_members(self, members: Sequence[Member]) -> "MixedEngine":
        vars(other := replace(self))["members"] = [*members]
        return other

    @property
    def networks(self) -> list[Engine]:
        return [member for member in self.members if isinstance(member, Engine)]

    def own_members(self) -> list[Engine]:
        """For an export, which only they can go into."""
        for member, part in zip(self.members, self.run.manifest["parts"], strict=True):
            if isinstance(member, Foreign):
                raise ConfigError(
                    f"{self.run.path} cannot be exported, since only KenLM reads its part "
                    f"{part['source']}. Copy the folder, which holds all that the mixture needs."
                )
        return self.networks

    @property
    def weights(self) -> list[float]:
        return [part["weight"] for part in self.run.manifest["parts"]]

    @cached_property
    def backend(self) -> Mixed:
        return self._mixed(steps=False)

    @cached_property
    def stepping_backend(self) -> Mixed:
        return self._mixed(steps=True) if self.runtime else self.backend

    def method(self, name: str, oov_penalty: bool) -> LogZMethod:
        for known in get_args(LogZ):
            if name == known:
                return LogZMethod(known, oov_penalty)
        raise ConfigError(f"--log-z cannot be {name!r}. {suggest(name, get_args(LogZ))}")

    @property
    def order(self) -> int:
        return max(member.order for member in self.members)

    def leaving_out(self, method: LogZMethod, context: Context, is_corpus: bool) -> AsNew:
        """Each part leaves out the lines that it has counted."""
        if is_corpus:
            raise ConfigError(
                f"{self.run.path} is a mixture, and has no one corpus for --leave-out. `filter` "
                "finds each part's own lines unasked."
            )
        parts = [part.leaving_out(method, context) for part in self.backend.parts]

        def as_new(ids: Ids, record_ends: Indices, documents: Indices) -> Doubles:
            known = self.run.vocabulary.known(ids)
            each = [part(known, record_ends, documents) for part in parts]
            return self.backend.mix(each) + method.spelling(ids)

        return as_new

    @property
    def default_log_z(self) -> LogZ:
        return "learnt"

    def describe(self) -> dict[str, Any]:
        return self.run.describe() | {
            "parts": self.run.manifest["parts"],
            "default_log_z": "learnt",
        }

    def _mixed(self, steps: bool) -> Mixed:
        joint = self.run.vocabulary
        return Mixed([Widened(x, joint, steps=steps) for x in self.members], self.weights, joint)
