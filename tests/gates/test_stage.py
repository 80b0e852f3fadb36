"""The parity stage's references: a layer at a time, saved, of the same scheme, and a float source."""

import ctypes
import gc
import json
import math
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from ascend_zoo.gates.engine.protocol import TOP, EngineFailure, Traits
from ascend_zoo.gates.parity.compare import Comparison
from ascend_zoo.gates.parity.localise import NAME
from ascend_zoo.gates.parity.workload import Observation, first_requests
from ascend_zoo.gates.reference.expected import KEPT, Expected, ReferenceOutput
from ascend_zoo.gates.reference.layerwise import run_reference
from ascend_zoo.gates.reference.stored import tensor_names
from ascend_zoo.gates.report import verdict
from ascend_zoo.hub import read_config
from tests.gates.faults import FAULTS, shorten_decodes, wrap
from tests.support.engine import random_tokens
from tests.support.gated import Gated, altered, failures, run_parity, small
from tests.support.miniatures import reference
from tests.support.reference import Reference

# Granite is Llama with factors outside its layers too, on the embedding and on the logits.
GRANITE = {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "embedding_multiplier": 1.5,
    "logits_scaling": 2.0,
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama w8a8", {}),
        ("glm5 bf16", {}),
        ("qwen3_next bf16", {}),
        ("deepseek_v3_2 fp8", {}),
        ("llama bf16", GRANITE),
    ],
)
def test_a_layer_at_a_time_gives_what_the_whole_model_does(name, settings):
    folder, sequences = small(*name.split(), **settings), [random_tokens(90, 0), [7]]
    for tokens, truth in zip(
        sequences, run_reference(folder, reference(folder).config, sequences), strict=True
    ):
        torch.testing.assert_close(truth.logprobs, reference(folder).logprobs(tokens).topk(KEPT).values)


def peak_growth(work):
    """Of resident memory, in bytes. It counts mapped files."""

    def status(key):
        return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


@pytest.mark.full
def test_the_reference_needs_memory_for_one_layer():
    depth, tokens = 16, random_tokens(8, 0)
    shallow, deep = small("deepseek_v3_2", "fp8"), small("deepseek_v3_2", "fp8", num_hidden_layers=depth)
    run_reference(shallow, read_config(shallow), [tokens])  # pages in the code
    layer = sum(t.nbytes for t in Reference(shallow).model().model.layers[1].state_dict().values())
    by_layer = peak_growth(lambda: run_reference(deep, read_config(deep), [tokens]))
    whole = peak_growth(lambda: Reference(deep).logprobs(tokens))
    print(f"MEMORY in MB: a layer {layer / 1e6:.1f}, by layer {by_layer / 1e6:.1f}, whole {whole / 1e6:.1f}")
    assert by_layer < 5 * layer < whole / 3  # the rest is empty modules, and the allocator's slack


@cache
def saved():
    kept = []
    run_parity(small("llama"), on_reference=kept.append, seed=3)
    return kept[0].to_bytes()


@pytest.fixture
def expected(tmp_path):
    (tmp_path / "saved").write_bytes(saved())
    return Expected.load(tmp_path / "saved")


def test_a_saved_reference_serves_another_launch_without_the_weights(expected, tmp_path):
    shutil.copy(small("llama") / "config.json", tmp_path)
    checks = run_parity(tmp_path, Gated(small("llama"), "ngram"), expected)
    assert verdict(list(checks.values())) == "passed" and expected.origin.seed == 3
    assert checks["decode"].count > 100


@pytest.mark.full
def test_an_engine_that_always_leaves_the_saved_text_fails(expected, monkeypatch):
    """Few tokens must not turn a fail into "not checked"."""
    gated = Gated(small("llama"))
    shorten_decodes(monkeypatch, lambda _: 1)
    failed = failures(run_parity(small("llama"), gated, expected))
    assert {"decode", "decode past RoPE's original length"} <= failed.keys() and "prefill" not in failed


@pytest.mark.parametrize(
    ("change", "message"),
    [({"max_length": 200}, "--max-model-len of 302"), ({"overrides": {"rope_theta": 5}}, "--hf-overrides")],
)
def test_a_saved_reference_that_does_not_fit_the_launch_is_refused(expected, change, message):
    gated = Gated(small("llama"))
    gated.traits = replace(gated.traits, **change)
    with pytest.raises(ValueError, match=message):
        run_parity(small("llama"), gated, expected)


def test_a_truncated_or_foreign_file_is_not_a_saved_reference(tmp_path):
    (tmp_path / "cut").write_bytes(saved()[:-100])
    for file in (tmp_path / "cut", next(small("llama").glob("*.safetensors"))):
        with pytest.raises(ValueError, match="not a saved reference"):
            Expected.load(file)


@pytest.mark.full
def test_a_checkpoint_of_the_same_scheme_is_held_to_parity(tmp_path):
    folder = small("llama", "w8a8")
    other = altered(folder, tmp_path / "other", "model.layers.1.self_attn.v_proj.deq_scale", 1.25)
    checks = run_parity(folder, reference=other)
    assert "prefill" in failures(checks) and checks[NAME].note == "layer 1, attention"


@pytest.mark.full
def test_a_float_source_gives_kl_and_top_1_agreement(tmp_path):
    source, folder = small("llama"), small("llama", "w8a8")
    checks = run_parity(folder, reference=source)
    assert verdict(list(checks.values())) == "passed"
    assert 0 < checks["KL, decode"].value < 0.01 and 0.9 < checks["top-1 agreement"].value < 1
    spoilt = altered(folder, tmp_path / "spoilt", "model.layers.0.mlp.down_proj.weight_scale", 2)
    assert {"KL, prefill", "top-1 agreement"} <= failures(run_parity(spoilt, reference=source)).keys()


def test_kl_is_torchs_when_the_reported_tokens_hold_all_the_mass():
    generator = torch.Generator().manual_seed(0)
    true, given = (torch.randn(50, TOP, generator=generator).log_softmax(-1) for _ in range(2))
    values, tokens = true.sort(descending=True)
    rows = [
        Observation(0, at, "prefill", 0, 1, dict(enumerate(row.tolist()))) for at, row in enumerate(given)
    ]
    compared = Comparison(rows, [ReferenceOutput(tokens.int(), values, torch.ones(50), None, None)])
    wanted = torch.kl_div(given, true, log_target=True).sum(1)
    torch.testing.assert_close(compared.divergence().float(), wanted, atol=1e-4, rtol=0)
    assert compared.top1_agrees.tolist() == (true.argmax(1) == given.argmax(1)).tolist()


@pytest.mark.parametrize(
    ("served", "other", "message"),
    [("llama bf16", "qwen bf16", "another model"), ("llama bf16", "llama w8a8", "its float source")],
)
def test_an_unsuitable_reference_is_refused_before_any_request(served, other, message):
    with pytest.raises(ValueError, match=message):
        run_parity(small(*served.split()), object(), small(*other.split()))


@pytest.mark.full
def test_a_wrong_indexer_fails_where_twice_index_topk_is_out_of_reach(monkeypatch):
    folder = small("deepseek_v3_2", index_topk=320)
    gated = Gated(folder)
    FAULTS["indexer RoPE in the other order"].seed(gated, monkeypatch)
    checks = run_parity(folder, gated)
    assert checks["decode past 2 x index_topk"].status == "not checked"
    assert "prefill past index_topk" in failures(checks)


@pytest.mark.parametrize(("max_length", "longest"), [(32768, 4224), (4096, 4063)])
def test_a_full_size_model_always_gets_a_long_prompt(max_length, longest):
    config = {"hidden_size": 1024, "num_hidden_layers": 28, "vocab_size": 151936}
    requests = first_requests(config, Traits(max_length, 128, 8, True, "npu"), 0)
    assert len(requests[-1].prompt) == longest


def test_an_engine_sure_of_tokens_that_the_reference_never_kept_is_far_from_it():
    logprobs = torch.arange(0.0, -KEPT, -1).log_softmax(0)
    row = dict(enumerate(logprobs[:TOP].tolist(), 100))
    truth = ReferenceOutput(torch.arange(KEPT).int()[None], logprobs[None], torch.ones(1), None, None)
    assert Comparison([Observation(0, 0, "decode", 0, 1, row)], [truth]).divergence() > 5


def test_only_the_indexs_shards_are_read(tmp_path):
    folder = shutil.copytree(small("llama"), tmp_path / "copy", ignore=shutil.ignore_patterns("*index.json"))
    (file,) = folder.glob("*.safetensors")
    (folder / f"._{file.name}").write_text("from a Mac")
    shutil.copy(file, folder / "stale.safetensors")
    with pytest.raises(ValueError, match="is in 2 files"):
        tensor_names(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": file.name}}))
    assert list(tensor_names(folder)) == [file]


def test_one_nan_fails(expected, monkeypatch):
    def spoil(answers, requests):
        for request, answer in zip(requests, answers, strict=True):
            if request.prompt_logprobs and len(request.prompt) == 40:
                answer.rows[5] = dict.fromkeys(answer.rows[5], math.nan)
        return answers

    gated = Gated(small("llama"))
    wrap(monkeypatch, gated, "generate", spoil)
    assert {"mean", "worst token"} <= failures(run_parity(small("llama"), gated, expected)).keys()


def test_an_answer_that_is_cut_short_is_the_engines_failure(monkeypatch):
    gated = Gated(small("llama"))
    wrap(
        monkeypatch, gated, "generate", lambda answers, _: [a._replace(output=a.output[1:]) for a in answers]
    )
    with pytest.raises(EngineFailure, match=r"3 tokens and .* not 4 and"):
        run_parity(small("llama"), gated)


def test_fp8_as_int8_has_the_usual_limit_and_its_cost_apart():
    kept, folder = [], small("qwen", "fp8")
    checks = run_parity(folder, on_reference=kept.append)
    assert verdict(list(checks.values())) == "passed" and checks["decode"].allowed[1] == 2.5
    assert 0.3 < checks["cost of FP8 as int8"].value < 3
    # A reference from before the gate converted: FP8's own values, and none of the further runs.
    (old,), config = kept, read_config(folder)
    truths = [
        ReferenceOutput(*t[:5])
        for t in run_reference(folder, config, [case.tokens[:-1] for case in old.cases])
    ]
    old = Expected(old.origin.model_copy(update={"config": config}), old.cases, truths)
    checks = run_parity(folder, reference=old)
    assert verdict(list(checks.values())) == "passed" and checks["decode"].allowed[1] == 6
