"""Mixed batches on the harness, against PEFT."""

from functools import partial

import pytest

from ascend_zoo.parallel import Layout, Mesh
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.types import Sampling
from tests.lora import work
from tests.lora.work import LIMITS, generate, mix
from tests.support.adapters import ATTENTION, KINDS, MLP, adapter, assert_adapted, versioned
from tests.support.engine import Engine, load, random_tokens
from tests.support.miniatures import miniature
from tests.support.proposers import FEW, Guesser
from tests.support.ranks import Ranks

alone = partial(generate, Mesh(), Device())


@pytest.fixture(scope="module")
def base():
    return miniature("llama")


@pytest.fixture(scope="module")
def folders(base):
    """Three adapters for two slots, so that one is swapped out and comes back while others run."""
    first, second, third = (adapter(base, kind) for kind in KINDS)
    return [first, second, None, third, first]


def test_adapters_and_the_base_share_batches_and_swap_slots(base, folders):
    assert_adapted(base, alone(base, folders))


def test_on_a_w8a8_base(base):
    quantized = miniature("llama", "w8a8")
    assert_adapted(base, alone(quantized, [adapter(base, "all"), None]), quantized)


@pytest.mark.full
def test_two_ranks_in_each_way_of_splitting(base, folders):
    ranks = Ranks(2, work)
    try:
        for sequence, fully_sharded in ((False, False), (True, True)):
            layout = Layout(tp=2, sequence_parallel=sequence)
            assert_adapted(base, ranks.run(layout, generate, base, folders, fully_sharded)[1])
    finally:
        ranks.stop()


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen", " ".join([*ATTENTION, *MLP, "lm_head"])),
        ("deepseek_v3", "q_a_proj q_b_proj kv_a_proj_with_mqa o_proj 0.mlp.up_proj shared_experts.down_proj"),
        pytest.param("qwen3_moe", " ".join(ATTENTION), marks=pytest.mark.full),
        pytest.param(
            "qwen3_next",
            "q_proj in_proj_qkvz in_proj_ba out_proj shared_expert.up_proj",
            marks=pytest.mark.full,
        ),
    ],
)
def test_other_families(name, targets):
    """DeepSeek's sizes are those at which MLA would fuse its prolog."""
    base = miniature(name)
    assert_adapted(base, alone(base, [adapter(base, "all", targets), None]))


def test_with_drafts_and_prefix_hits(base, folders):
    engine = Engine(load(base, lora=LIMITS)[0], Guesser(0), drafts=2, prefix_caching=True, max_tokens=160)
    prompt, few = random_tokens(130, 0), Sampling(temperature=100.0, seed=0, logprobs=0, allowed_tokens=FEW)
    for hit in (0, 128):
        jobs = {folder: engine.add(prompt, 24, few, versioned(folder)) for folder in folders[1:4]}
        engine.drain()
        assert all(job.hit == hit and {0, 2} <= set(job.accepted) for job in jobs.values())
    assert_adapted(base, {folder: [job.sample] for folder, job in jobs.items()})


def test_a_draft_model_that_borrows_the_embedding_and_head():
    base = miniature("qwen3_next")
    engine = Engine(*load(base, mtp=True, lora=LIMITS), drafts=2, max_tokens=47)
    assert_adapted(base, mix(engine, [adapter(base, "ends"), None], wanted=4))
