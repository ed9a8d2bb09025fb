"""The names of a model's files. An exported file holds its entries under the same names."""

from pathlib import Path

# Where a run goes when the user names no folder.
RUNS = Path("runs")
# A folder inside a run folder, which holds a newer run until that is ready to replace the old one.
NEXT = ".nce-lm-next"

# These are written when a run begins, and never change. The manifest has their checksums.
MANIFEST = "run.json"
CONFIG = "config.yaml"
VOCABULARY = "vocabulary.tsv"
TOKENIZER = "tokenizer.json"
PHRASES = "phrases.json"
LABELS = "labels.json"  # A classifier's label names.
EXAMPLES = "examples.jsonl"  # A few examples of each label, for training a classifier further.

# Training writes these as it goes. In a name, {} stands for a number.
BEST = "best.safetensors"  # The weights that did best on the held-out text.
LAST = "last.safetensors"  # The weights of the latest checkpoint.
STATE = "training-state-{}.safetensors"  # All else that is needed to resume from that step.
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.nce-lm.{}"  # For TensorBoard.
REPORT = "report.json"  # A run has finished if, and only if, it has a report.

# These belong to one kind of model.
COUNTS = "ngrams.safetensors"
NGRAM_INDEX = "ngram-index.safetensors"  # It only saves time, so a model may lack it.
SINGLE_LINE_NGRAMS = "lone-ngrams.safetensors"  # N-grams that recur, but only within one line.
LOG_Z_HEAD = "log-z.safetensors"  # It predicts ln Z for the best weights.
VECTORS = "vectors.safetensors"  # The finished word vectors, or the table of text embeddings.
FEATURES = "classifier.safetensors"  # A classifier's weights.

# The held-out texts that a run can keep a copy of, each with the name that messages give it.
SPLITS = {"valid": "the held-out text", "test": "the test text"}


def held_out_file(split: str) -> str:
    """Return the name of the file that holds the copy of a held-out text."""
    return f"{split}.txt"
