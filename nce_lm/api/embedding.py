"""Embedding and searching the records of files, for `nce-lm vectors embed` and `search`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nce_lm.api.strings import pack_clean_texts
from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig
from nce_lm.embedding.table import Embedder
from nce_lm.io.files import Source, describe_sources, find_sources
from nce_lm.io.outputs import OutputFile
from nce_lm.pipelines import embedding, searching
from nce_lm.pipelines.searching import Match
from nce_lm.vectors.loading import open_embedder


class SearchResult(NamedTuple):
    query: str
    matches: list[Match]  # There are none if the query is blank, or has no known word.


class Records(NamedTuple):
    """The files that a command is to embed, and how."""

    sources: Sequence[Source]
    reading: InputConfig
    threads: int

    def embedded(self, embedder: Embedder) -> Iterator[embedding.EmbeddedBlock]:
        return embedding.embed_records(embedder, self.sources, self.reading, self.threads)


def embed_as_lines(model: Path | None, records: Records, as_json: bool) -> Iterator[bytes]:
    """Yield a line with each record's vector, some lines at a time."""
    embedder, _ = open_embedder(model)
    for vectors in embedding.take_vectors(records.embedded(embedder)):
        yield embedding.format_vectors(vectors, as_json)


def embed_to_file(
    model: Path | None, records: Records, out: Path, as_json: bool, overwrite: bool
) -> None:
    """Write the records' vectors to a file, in the format that its name suggests."""
    embedder, model_files = open_embedder(model)
    made_from = [*model_files, *(source.origin for source in records.sources)]
    target = OutputFile(out, "file of embeddings", made_from, overwrite)
    blocks = embedding.take_vectors(records.embedded(embedder))
    embedding.save_vectors(blocks, embedder.dim, target, as_json)


def search(
    model: Path | None, records: Records, queries: list[str] | None, count: int
) -> Iterator[list[SearchResult]]:
    """Yield the `count` nearest records to each query, some queries at a time.

    With no `queries`, each line of standard input is one, and is answered as soon as it comes.
    """
    embedder, _ = open_embedder(model)
    blocks = _refusing_if_empty(records.embedded(embedder), records.sources)
    if queries is not None:
        all_matches = searching.find_nearest(
            embedder.embed(pack_clean_texts(queries)), blocks, count
        )
        yield list(map(SearchResult, queries, all_matches))
        return
    with searching.save_blocks(blocks) as saved:
        lines = Records(find_sources(["-"]), InputConfig(plain=True), threads=1)
        for query_block, vectors in lines.embedded(embedder):
            texts = [text.decode().strip() for text in query_block.texts]
            yield list(map(SearchResult, texts, searching.find_nearest(vectors, saved, count)))


def _refusing_if_empty(
    blocks: Iterator[embedding.EmbeddedBlock], sources: Sequence[Source]
) -> Iterator[embedding.EmbeddedBlock]:
    has_vectors = False
    for block in blocks:
        has_vectors = has_vectors or bool(block.vectors.any())
        yield block
    if not has_vectors:
        raise NceLmError(
            f"{describe_sources(sources)} has nothing to search: it is empty, or the model knows "
            "none of its words."
        )
