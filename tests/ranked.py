"""Run by torchrun with two ranks: what can be checked only from inside them."""

import sys
from dataclasses import replace
from unittest import mock

import torch
from helpers import NCE_PAIRS, NETWORK_CHOICES, make_step, random_batch
from torch import distributed

from nce_lm.base.system import find_place
from nce_lm.config.schema import RuntimeConfig
from nce_lm.devices.processor import ONE_RANK
from nce_lm.devices.runtime import running
from nce_lm.lm.nn.model import Batch


def check_identical_weights(runtime):
    ranks = runtime.ranks
    for choices in [*NCE_PAIRS, *NETWORK_CHOICES, ("model.tied=no", "objective.name=softmax")]:
        step = make_step(120, *choices, "model.dropout=0.1", runtime=runtime)
        for seed in range(3):
            step(random_batch(120, 10 * ranks.rank + seed), 1.0)
        weights = [x.cpu().numpy().tobytes() for x in step.model.state_dict().values()]
        assert ranks.gather(weights) == [weights] * 2, choices


def check_own_noise(runtime):
    step = make_step(120, runtime=runtime)
    first, second = runtime.ranks.gather(step.noise.draw((50,), step.generator).tolist())
    assert first != second


def check_one_large_batch(runtime):
    """With no noise and no dropout, two half batches make the step that the whole makes."""
    alone = replace(runtime, ranks=ONE_RANK)
    half, whole = (make_step(120, "objective.name=softmax", runtime=r) for r in (runtime, alone))
    for seed in range(3):
        batch = random_batch(120, seed)
        own = Batch(*(x[:, runtime.ranks.rank :: 2].contiguous() for x in batch[:4]))
        torch.testing.assert_close(half(own, 1.0), whole(batch, 1.0))
    ours, theirs = half.model.state_dict(), whole.model.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def bytes_sent(size, runtime):
    step = make_step(size, runtime=runtime)
    with (
        mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as reduce,
        mock.patch.object(distributed, "all_gather", wraps=distributed.all_gather) as gather,
    ):
        step(random_batch(size, runtime.ranks.rank), 1.0)
    sent = [x.args[0] for x in reduce.call_args_list] + [x.args[1] for x in gather.call_args_list]
    return sum(tensor.nbytes for tensor in sent)


def check_traffic(runtime):
    dense, rows = 10 * 8 * 8 + 5 * 8 + 1, 2 * 24 + 40
    expected = 4 * dense + rows * (8 + 4 * 8)
    assert bytes_sent(100, runtime) == bytes_sent(100_000, runtime) == expected


with running(RuntimeConfig(sys.argv[1], "fp32"), find_place(), training=True) as runtime:
    for check in (check_identical_weights, check_own_noise, check_one_large_batch, check_traffic):
        check(runtime)
    check_identical_weights(replace(runtime, dtype=torch.bfloat16))
print("checked")
