"""A tiny teacher, and texts for it. It is a real transformer with random weights."""

import json
import string
from pathlib import Path

import numpy as np
import torch
from helpers import write

TOPICS = ("river", "stone", "cloud", "plant", "music")
TEACHER_DIM = 32
UNSEEN_WORDS = [f"unseen{letter}" for letter in string.ascii_lowercase]  # No corpus has these.


def topic_words(topic, letters="abcdefghijkl"):
    return [f"{topic}{letter}" for letter in letters]


def topic_lines(count, seed=0, length=5):
    """Return distinct lines, each of whose words are of one topic."""
    rng = np.random.default_rng(seed)
    lines = {}
    while len(lines) < count:
        words = rng.choice(topic_words(rng.choice(TOPICS)), length)
        lines[" ".join(words)] = None
    return list(lines)


def make_teacher(folder, pooling="mean", prompts=None, include_prompt=True):
    """Save a sentence-transformers model whose words are near the others of their topic."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
    from transformers import BertConfig, BertModel, BertTokenizerFast

    characters = string.ascii_lowercase + string.digits
    words = [word for topic in TOPICS for word in topic_words(topic)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", *characters]
    tokens += [*(f"##{character}" for character in characters), *UNSEEN_WORDS, *words]
    base = Path(folder) / "base"
    BertTokenizerFast(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(
        base
    )

    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=TEACHER_DIM,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=TEACHER_DIM,
        max_position_embeddings=32,
    )
    network = BertModel(config)
    with torch.no_grad():
        table = network.embeddings.word_embeddings.weight
        table.normal_(0, 0.1)
        table[-len(words) :] += 0.1 * torch.randn(len(TOPICS), TEACHER_DIM).repeat_interleave(12, 0)
        for weight in network.encoder.parameters():
            if weight.ndim == 2:
                weight.normal_(0, 0.1)  # so that a text's vector is no plain sum
    network.save_pretrained(base)

    modules = [
        Transformer(str(base), max_seq_length=24),
        Pooling(TEACHER_DIM, pooling, include_prompt=include_prompt),
    ]
    teacher = Path(folder) / "teacher"
    SentenceTransformer(modules=modules, prompts=prompts, device="cpu").save(str(teacher))
    return teacher


def question_answer_pairs(count, seed=0):
    """Return pairs that share no word. Each word of a question has its own word in the answer."""
    rng = np.random.default_rng(seed)
    question_words = [word for topic in TOPICS[:2] for word in topic_words(topic)]
    answer_words = [word for topic in TOPICS[2:4] for word in topic_words(topic)]
    pairs = []
    for _ in range(count):
        chosen = rng.choice(len(question_words), 3, replace=False)
        question = " ".join(question_words[index] for index in chosen)
        pairs.append((question, " ".join(answer_words[index] for index in chosen)))
    return pairs


def write_pairs(pairs, name="pairs.jsonl"):
    records = [json.dumps({"question": question, "answer": answer}) for question, answer in pairs]
    return write("\n".join(records) + "\n", name)
