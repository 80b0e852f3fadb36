"""One request cannot spoil another's answer or stop the engine. vLLM's own scheduler drives these."""

import asyncio
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engine import random_tokens
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.parity import Sample
from tests.support.serving.core import POISON, Answer, Core, poisoned
from tests.support.serving.server import assert_parity, speculate

CLEAN = {"logit_bias": {POISON: -100}}  # no request may sample it
WANTED = 16  # tokens in a turn of streamed input
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2}


def never_drafted(source, folder):
    """A copy in which POISON's logit is 0, so that no draft proposes it."""
    for path in shutil.copytree(source, folder).glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in (name for name in tensors if name.endswith("head.weight")):
            tensors[name][POISON] = 0
        save_file(tensors, path, {"format": "pt"})
    return folder


def case(name, overrides, *flags, full=False):
    return pytest.param(name, overrides, flags, marks=[pytest.mark.full] * full, id=name)


@pytest.mark.parametrize(
    ("name", "overrides", "flags"),
    [
        case("qwen3_moe", {}),
        case("qwen3_next", HYBRID, *speculate("mtp", 2)),
        case("deepseek_v3", NARROW, *speculate("mtp", 2), "--no-async-scheduling", full=True),
        case("deepseek_v3_2", NARROW, *speculate("mtp", 2), full=True),
    ],
)
def test_nan_fails_its_own_request_alone(tmp_path, name, overrides, flags):
    """It passes through a batch with others, a prefix that others share, and blocks that others reuse."""
    folder, prefix = never_drafted(miniature(name, **overrides), tmp_path / name), random_tokens(132, 0)
    blocks = "--num-gpu-blocks-override", "24" if name == "qwen3_next" else "8"
    with Core(folder, *blocks, *flags) as core, poisoned(core):
        beside = core.add(random_tokens(100, 1), **CLEAN)  # so that the next one's chunk spans a block's edge
        guilty = core.add([*prefix, POISON, *prefix[:20]], **CLEAN)
        (sharing,) = core.generate([[*prefix, 7]], **CLEAN)
        retries = core.preemptions
        (hit,) = core.generate([[*prefix, 8]], **CLEAN)
        assert core.preemptions == retries, "the spoiled prefix is still cached"
        scored = core.add([5, POISON, *prefix], prompt_logprobs=0)
        core.drain()
        later = core.generate([random_tokens(seed, seed) for seed in range(1, 7)], **CLEAN)
        assert core.scheduler.kv_cache_manager.usage == 0
    assert [(answer.ending, answer.tokens) for answer in (guilty, scored)] == [("error", [])] * 2
    assert {answer.ending for answer in (beside, sharing, hit, *later)} == {"length"}
    samples = [answer.sample for answer in later]
    assert_parity(folder, beside=[beside.sample], sharing=[sharing.sample, hit.sample], later=samples)


def send_turn(core, name, tokens):
    """As AsyncLLM does for each piece of streamed input."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    core.answers.setdefault(name, Answer(name, []))
    params = SamplingParams(max_tokens=WANTED, logprobs=0, seed=0, ignore_eos=True)
    hasher = core.engine.request_block_hasher
    core.engine.add_request(Request(name, list(tokens), params, None, block_hasher=hasher, resumable=True))


def turn_samples(turns, tokens, logprobs):
    """vLLM drops each turn's last token from the context of the next."""
    context = []
    for turn, start in zip(turns, range(0, len(tokens), WANTED), strict=True):
        context += turn + tokens[start : start + WANTED]
        yield Sample(list(context), logprobs[start : start + WANTED])
        context.pop()


# The first turn ends on a block's edge, where a recurrent state is a step further than the scheduler holds.
TURNS = [random_tokens(length, length) for length in (129 - WANTED, 20, 1)]


@pytest.mark.parametrize(("name", "overrides"), [("llama", {}), ("qwen3_next", HYBRID)])
def test_streamed_input_resumes_rightly_between_other_requests(name, overrides):
    folder = miniature(name, **overrides)
    with Core(folder, "--max-num-seqs", "2") as core:
        for turn in TURNS:
            others = [core.add([5, 6], 3) for _ in range(2)]
            send_turn(core, "session", turn)
            core.drain()
            assert {answer.ending for answer in others} == {"length"}
    session = core.answers["session"]
    assert_parity(folder, later=list(turn_samples(TURNS, session.tokens, session.logprobs))[1:])


@pytest.mark.full
def test_streamed_input_through_async_llm():
    from vllm import SamplingParams
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    from tests.support.serving.vllm_config import configure

    async def pieces():
        for turn in TURNS:
            yield StreamingInput({"prompt_token_ids": list(turn)})

    async def session():
        params = SamplingParams(max_tokens=WANTED, logprobs=0, seed=0, ignore_eos=True)
        params.output_kind = RequestOutputKind.DELTA
        engine = AsyncLLM.from_vllm_config(configure(folder, "--max-model-len", "512", *speculate("mtp", 2)))
        try:
            return [output.outputs[0] async for output in engine.generate(pieces(), params, "session")]
        finally:
            engine.shutdown()

    folder = miniature("qwen3_next", **HYBRID)
    pairs = [
        pair
        for part in asyncio.run(session())
        for pair in zip(part.token_ids, part.logprobs or (), strict=True)
    ]
    tokens, logprobs = [token for token, _ in pairs], [row[token].logprob for token, row in pairs]
    assert_parity(folder, later=list(turn_samples(TURNS, tokens, logprobs))[1:])
