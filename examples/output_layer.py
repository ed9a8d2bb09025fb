"""Trains an ordinary PyTorch language model, with NceOutput for nn.Linear and cross_entropy.

python examples/output_layer.py data/ptb/train.txt data/ptb/valid.txt
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nce_lm import NceOutput

PADDING = -100  # NceOutput's ignore_index, which is the same as cross_entropy's
END = 0  # the id that starts and ends a line
UNKNOWN = 1
NUM_SPECIAL_IDS = 2
TRAIN_BATCH_LINES = 32
EVAL_BATCH_LINES = 64


class Model(nn.Module):
    def __init__(self, counts: Tensor, dim: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(counts), dim)
        self.lstm = nn.LSTM(dim, dim, batch_first=True)
        self.output = NceOutput(dim, counts)  # was: nn.Linear(dim, len(counts))
        self.embedding.weight = self.output.weight  # one table for inputs and outputs

    def forward(self, lines: list[Tensor], reduction: str = "mean") -> Tensor:
        """Return the loss of predicting each token of the lines from those before it."""
        inputs = pad_sequence([line[:-1] for line in lines], batch_first=True, padding_value=END)
        targets = pad_sequence(
            [line[1:] for line in lines], batch_first=True, padding_value=PADDING
        )
        hidden, _ = self.lstm(self.embedding(inputs))
        return self.output(hidden, targets, reduction)  # was: cross_entropy(self.output(hidden), …)


def build_vocabulary(text: str) -> dict[str, int]:
    """Give an id to each word that occurs more than once."""
    words = [word for word, count in Counter(text.split()).items() if count > 1]
    return {word: index for index, word in enumerate(words, NUM_SPECIAL_IDS)}


def encode(text: str, ids: dict[str, int]) -> list[Tensor]:
    """Return the ids of each line that is not blank, with END on both sides."""
    lines = ([ids.get(word, UNKNOWN) for word in line.split()] for line in text.split("\n"))
    return [torch.tensor([END, *line, END]) for line in lines if line]


def perplexity(model: Model, lines: list[Tensor]) -> float:
    model.eval()  # from here on, the loss is the exact cross-entropy
    total_loss = torch.zeros(())
    with torch.no_grad():
        for start in range(0, len(lines), EVAL_BATCH_LINES):
            total_loss += model(lines[start : start + EVAL_BATCH_LINES], reduction="sum")
    model.train()
    num_targets = sum(len(line) - 1 for line in lines)
    return float(torch.exp(total_loss / num_targets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    train_text = arguments.train.read_text("utf-8")
    ids = build_vocabulary(train_text)
    train = encode(train_text, ids)
    valid = encode(arguments.valid.read_text("utf-8"), ids)
    all_targets = torch.cat([line[1:] for line in train])
    model = Model(counts=all_targets.bincount(minlength=NUM_SPECIAL_IDS + len(ids)))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    print(f"untrained: perplexity {perplexity(model, valid):.2f}")
    for epoch in range(1, arguments.epochs + 1):
        for batch in torch.randperm(len(train)).split(TRAIN_BATCH_LINES):
            loss = model([train[index] for index in batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: perplexity {perplexity(model, valid):.2f}")


if __name__ == "__main__":
    main()
