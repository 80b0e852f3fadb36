import math

import pytest
import torch

from tests.support.engine import random_tokens
from tests.support.miniatures import miniature, reference
from tests.support.parity import LIMIT, Parity, Sample, measure
from tests.support.reference import Reference

TOKENS = torch.randint(512, (260,), generator=torch.Generator().manual_seed(0)).tolist()
SMALL = {"hidden_size": 256, "q_lora_rank": 128}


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
    assert (
        str(Parity(0.03, 0.01))
        == "parity 3.00 (median error 0.03000, bf16 floor 0.01000; tail 0.00, worst 0.00)"
    )


def scaled(part, factor):
    return lambda name, tensor: tensor * factor if part in name else tensor


def rotary_pairs_mixed_up(part, head):
    """Swaps the two conventions for pairs, in the first 64 rows of each head."""
    order = torch.cat([torch.arange(64).view(32, 2).T.flatten(), torch.arange(64, head)])
    return lambda name, t: (
        t.unflatten(0, (-1, head))[:, order].flatten(0, 1) if any(p in name for p in part) else t
    )


FAULTS = {
    "no Llama 3 scaling": ("llama", "bf16", {"rope_scaling": None}),
    "no Llama 3 scaling, int8": ("llama", "w8a8", {"rope_scaling": None}),
    "quant_bias twice": ("llama", "w8a8", scaled("o_proj.quant_bias", 2)),
    "no YaRN": ("deepseek_v3_2", "bf16", {"rope_scaling": None}),
    "dense attention": ("deepseek_v3_2", "bf16", {"index_topk": 2048}),
    "indexer weights negated": ("deepseek_v3_2", "bf16", scaled("weights_proj", -1)),
    "indexer weights negated, int8": ("deepseek_v3_2", "w8a8", scaled("weights_proj", -1)),
    "indexer RoPE": ("deepseek_v3_2", "bf16", rotary_pairs_mixed_up(("wq_b", "wk", "k_norm"), 128)),
    "no router bias": ("deepseek_v3_2", "bf16", scaled("e_score_correction_bias", 0)),
    "no groups": ("deepseek_v2", "bf16", {"topk_method": "greedy"}),
    "no QKV bias": ("qwen2", "bf16", scaled(".bias", 0)),
    "weights not normalised": ("qwen3_moe", "bf16", {"norm_topk_prob": False}),
    "no dt_bias": ("qwen3_next", "bf16", scaled("dt_bias", 0)),
    "whole head rotated": ("qwen3_next", "bf16", {"partial_rotary_factor": 1.0}),
    "wrong RoPE base": ("qwen3_next", "w8a8", {"rope_theta": 1e7}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_scores_above_the_limit(fault):
    name, form, change = FAULTS[fault]
    folder = miniature(name, form, **SMALL if name == "deepseek_v3_2" else {})
    if callable(change):
        faulty = Reference(folder)
        faulty.stored.tensors.update({key: change(key, t) for key, t in faulty.stored.tensors.items()})
    else:
        faulty = Reference(folder, **change)
    parity = measure(reference(folder), [sample(faulty, torch.bfloat16)])
    assert parity.score > LIMIT, parity


@pytest.mark.parametrize(
    ("name", "wrong", "by"),
    [("llama", 1, 1), ("qwen3_moe", 1, 1000), ("qwen3_moe", 16, 1), ("qwen3_moe", 24, 1000)],
)
def test_a_minority_of_wrong_values_fails(name, wrong, by):
    truth, tokens = reference(miniature(name)), random_tokens(61, 0)
    values = truth.logprobs(tokens[:-1]).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    assert measure(truth, [Sample(tokens, values.tolist())]).score == 0
    values[:wrong] -= by
    assert measure(truth, [Sample(tokens, values.tolist())]).score > LIMIT
