"""Checks what can be seen only from inside the ranks of a distributed job.

The tests run this script under torchrun with two ranks. Its argument is the device.
"""

import sys
from dataclasses import replace
from unittest import mock

import torch
from model_helpers import NCE_PAIRS, NETWORK_CHOICES, make_step, random_batch
from torch import distributed

from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.ranks import ONE_RANK, read_rank_info
from nce_lm.devices.torch_setup import start_torch_runtime
from nce_lm.lm.nn.model import Batch

VOCABULARY_SIZE = 120


def check_weights_stay_identical(runtime):
    """Each rank has its own batches and its own dropout, but all must make the same update."""
    ranks = runtime.ranks
    for choices in [*NCE_PAIRS, *NETWORK_CHOICES, ("model.tied=no", "objective.name=softmax")]:
        step = make_step(VOCABULARY_SIZE, *choices, "model.dropout=0.1", runtime=runtime)
        for seed in range(3):
            step(random_batch(VOCABULARY_SIZE, 10 * ranks.rank + seed), 1.0)
        weights = [tensor.cpu().numpy().tobytes() for tensor in step.model.state_dict().values()]
        assert ranks.gather(weights) == [weights] * 2, choices


def check_ranks_draw_different_noise(runtime):
    step = make_step(VOCABULARY_SIZE, runtime=runtime)
    first, second = runtime.ranks.gather(step.noise.draw((50,), step.generator).tolist())
    assert first != second


def check_two_half_batches_equal_a_whole_one(runtime):
    """This holds only with no noise and no dropout."""
    alone = replace(runtime, ranks=ONE_RANK)
    half_step = make_step(VOCABULARY_SIZE, "objective.name=softmax", runtime=runtime)
    whole_step = make_step(VOCABULARY_SIZE, "objective.name=softmax", runtime=alone)
    for seed in range(3):
        batch = random_batch(VOCABULARY_SIZE, seed)
        half = Batch(*(tensor[:, runtime.ranks.rank :: 2].contiguous() for tensor in batch[:4]))
        torch.testing.assert_close(half_step(half, 1.0), whole_step(batch, 1.0))
    torch.testing.assert_close(
        half_step.model.state_dict(), whole_step.model.state_dict(), rtol=1e-3, atol=1e-4
    )


def bytes_sent_in_a_step(vocabulary_size, runtime):
    step = make_step(vocabulary_size, runtime=runtime)
    with (
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce,
        mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as all_gather,
    ):
        step(random_batch(vocabulary_size, runtime.ranks.rank), 1.0)
    sent = [call.args[0] for call in all_reduce.call_args_list]
    sent += [call.args[1] for call in all_gather.call_args_list]
    return sum(tensor.nbytes for tensor in sent)


def check_traffic_does_not_grow_with_the_vocabulary(runtime):
    dim, batch_tokens, noise_samples = 8, 24, 40
    dense_numbers = 10 * dim * dim + 5 * dim + 1
    rows = 2 * batch_tokens + noise_samples  # for the inputs, the targets and the noise
    row_bytes = 8 + 4 * dim  # an int64 id and a float32 gradient
    expected = 4 * dense_numbers + rows * row_bytes
    assert bytes_sent_in_a_step(100, runtime) == expected
    assert bytes_sent_in_a_step(100_000, runtime) == expected


with start_torch_runtime(
    RuntimeConfig(sys.argv[1], "fp32"), read_rank_info(), training=True
) as runtime:
    check_weights_stay_identical(runtime)
    check_ranks_draw_different_noise(runtime)
    check_two_half_batches_equal_a_whole_one(runtime)
    check_traffic_does_not_grow_with_the_vocabulary(runtime)
    check_weights_stay_identical(replace(runtime, dtype=torch.bfloat16))
print("checked")
