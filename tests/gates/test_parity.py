import math

import pytest
import torch

from tests.support.miniatures import miniature, reference
from tests.support.parity import Parity, Sample, measure

TOKENS = torch.randint(512, (260,), generator=torch.Generator().manual_seed(0)).tolist()


def sample(system, dtype=torch.float32, last=130):
    """By default, only tokens well past index_topk and YaRN's original length."""
    rows = system.logprobs(TOKENS, dtype)
    return Sample(TOKENS, [rows[i - 1, TOKENS[i]].item() for i in range(len(TOKENS) - last, len(TOKENS))])


@pytest.mark.parametrize("last", [1, 7, len(TOKENS) - 1])
def test_float32_scores_zero_on_any_tail(last):
    llama = reference(miniature("llama"))
    assert measure(llama, [sample(llama, last=last)]).error < 1e-4


def test_bf16_scores_one():
    llama = reference(miniature("llama"))
    assert measure(llama, [sample(llama, torch.bfloat16)]).score == pytest.approx(1, abs=0.1)


def test_the_error_is_the_median_over_all_samples():
    llama = reference(miniature("llama"))
    exact = sample(llama, last=3).logprobs
    samples = [
        Sample(TOKENS, [exact[0] + 0.1, exact[1] - 0.3, exact[2] - 9]),
        Sample(TOKENS, [exact[2] - 0.5]),
    ]
    assert measure(llama, samples).error == pytest.approx(0.4, abs=1e-3)


@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf])
def test_one_value_that_is_not_finite_fails(value):
    llama = reference(miniature("llama"))
    assert measure(llama, [Sample(TOKENS, [value, *sample(llama).logprobs[1:]])]).score == math.inf


def test_nothing_to_measure_is_an_error():
    with pytest.raises(ValueError, match="at least one sample"):
        measure(reference(miniature("llama")), [])
    for logprobs in ([], [-1.0, -1.0]):
        with pytest.raises(ValueError, match="log-probabilities for 2 tokens"):
            Sample([5, 6], logprobs)


def test_the_summary_gives_score_error_and_floor():
    assert str(Parity(0.03, 0.01)) == "parity 3.00 (median error 0.03000, bf16 floor 0.01000)"
