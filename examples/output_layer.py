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

PADDING = -100  # NceOutput's ignore_index, as cross_entropy's
END, UNKNOWN = 0, 1


class Model(nn.Module):
    def __init__(self, counts: Tensor, dim: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(counts), dim)
        self.lstm = nn.LSTM(dim, dim, batch_first=True)
        self.output = NceOutput(dim, counts)  # was: nn.Linear(dim, len(counts))
        self.embedding.weight = self.output.weight

    def forward(self, lines: list[Tensor], reduction: str = "mean") -> Tensor:
        inputs = pad_sequence([line[:-1] for line in lines], True, END)
        targets = pad_sequence([line[1:] for line in lines], True, PADDING)
        hidden, _ = self.lstm(self.embedding(inputs))
        return self.output(hidden, targets, reduction)  # was: cross_entropy(self.output(hidden), …)


def encode(text: str, ids: dict[str, int]) -> list[Tensor]:
    lines = ([ids.get(word, UNKNOWN) for word in line.split()] for line in text.split("\n"))
    return [torch.tensor([END, *line, END]) for line in lines if line]


def perplexity(model: Model, lines: list[Tensor]) -> float:
    model.eval()  # from here on, the loss is the exact cross-entropy
    with torch.no_grad():
        nats = sum(model(lines[at : at + 64], "sum") for at in range(0, len(lines), 64))
    model.train()
    return float(torch.exp(nats / sum(len(line) - 1 for line in lines)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    texts = [path.read_text("utf-8") for path in (arguments.train, arguments.valid)]
    words = [word for word, count in Counter(texts[0].split()).items() if count > 1]
    ids = {word: index for index, word in enumerate(words, 2)}
    train, valid = (encode(text, ids) for text in texts)
    model = Model(torch.cat([line[1:] for line in train]).bincount(minlength=len(ids) + 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    print(f"untrained: perplexity {perplexity(model, valid):.2f}")
    for epoch in range(1, arguments.epochs + 1):
        for batch in torch.randperm(len(train)).split(32):
            model([train[index] for index in batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch}: perplexity {perplexity(model, valid):.2f}")


if __name__ == "__main__":
    main()
