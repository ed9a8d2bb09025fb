"""Settings that make no sense together."""

import pytest
from helpers import SAMPLE, TINY, run_cli


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--noise bigram --set noise.shared=true", "previous word"),
        ("--noise bigram --set noise.power=0.75", "noise.power"),
        ("--noise batch -k 10", "-k cannot apply"),
        ("--noise batch --set noise.power=0.75", "noise.power"),
        ("--noise batch --set noise.shared=false", "own targets"),
        ("--noise batch --set train.sequences=1", "other sequences"),
        ("--objective softmax --noise bigram", "draws no noise"),
        ("--objective binary --set objective.log_z_penalty=0.1", "by itself"),
        ("--set objective.noise_ratio=2", "--objective binary"),
        ("--set objective.gamma=0", "cancels out"),
        ("--arch gru --set model.span=3", "no such limit"),
        ("--arch log-bilinear --set model.layers=2", "one linear map"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(options, reason):
    run_cli("train", SAMPLE, *options.split()).refused(2, reason)


@pytest.mark.parametrize("options", [[], ["--noise", "uniform"], ["-k", 5]])
def test_softmax_says_that_it_ignores_the_noise(options):
    outcome = run_cli("train", SAMPLE, *TINY, "--objective", "softmax", *options).succeeded()
    assert ("no effect" in outcome.err) == bool(options)
