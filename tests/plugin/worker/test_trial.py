"""The trial of the operators at start-up, on a virtual NPU whose operators are broken on purpose."""

import json

import pytest

from tests.support.families import NARROW
from tests.support.miniatures import SPARSE_C8, miniature, rounding
from tests.support.parity import Sample
from tests.support.serving.server import assert_parity, speculate

full = pytest.mark.full
DYNAMIC = {"miniature": {"w8a8": {"W8A8_DYNAMIC": r"\.(q_a|q_b|kv_a|o|gate|up|down)_proj"}}}
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2}


def settings(**keys):
    return "--additional-config", json.dumps(keys)


def serve(on_npu, folder, *flags, broken="", env=None, fault=None):
    served = on_npu("serve", folder, *flags, env={"VIRTUAL_NPU_BROKEN": broken} | (env or {}), fault=fault)
    assert "error" not in served, served["error"]
    assert_parity(folder, answers=[Sample(*sample) for sample in served["samples"]])
    return served


def replaced(served):
    return sorted(text.split()[0] for text in served["warnings"] if "failed its trial" in text)


def test_each_broken_operator_gets_one_warning_and_its_composed_form_stays_in_the_graph(on_npu):
    broken = "npu_add_rms_norm=raise,npu_mrope=wrong"
    served = serve(on_npu, miniature("llama"), broken=broken, fault="no_swiglu_in_torch_npu")
    assert replaced(served) == served["plain"] == ["npu_add_rms_norm", "npu_mrope", "npu_swiglu"]
    assert all("several launches" in text and "trusted_ops" in text for text in served["warnings"])
    assert served["replays"] > 0


@pytest.mark.full
def test_v3_2_keeps_its_graphs_without_sparse_attention_and_the_fused_prolog_and_experts(on_npu):
    names = ["npu_grouped_matmul_swiglu_quant_v2", "npu_mla_prolog_v3", "npu_sparse_flash_attention"]
    folder = miniature("deepseek_v3_2", "w8a8", **DYNAMIC)
    served = serve(on_npu, folder, *speculate("mtp", 1), broken=",".join(f"{name}=wrong" for name in names))
    assert replaced(served) == served["plain"] == names and served["replays"] > 0


@pytest.mark.full
def test_a_chip_that_rejects_a_float32_state_gets_the_composed_delta_rule(on_npu):
    name, flags = (
        "npu_recurrent_gated_delta_rule",
        ("--mamba-ssm-cache-dtype", "float32", *speculate("mtp", 2)),
    )
    served = serve(on_npu, miniature("qwen3_next", **HYBRID), *flags, broken=f"{name}=raise")
    assert replaced(served) == [name] and served["replays"] > 0


@pytest.mark.full
def test_a_composed_form_that_waits_for_the_device_turns_graphs_off(on_npu):
    served = serve(on_npu, miniature("qwen"), broken="npu_fused_infer_attention_score=wrong")
    (warning,) = served["warnings"]
    assert "graphs are off" in warning and not served["replays"]


@pytest.mark.full
def test_a_bad_cast_to_nz_does_not_condemn_the_operators_that_read_it(on_npu):
    served = serve(on_npu, miniature("qwen3_moe", "w8a8"), broken="npu_format_cast=wrong")
    assert replaced(served) == ["npu_format_cast"] and "NZ" in served["warnings"][0] and served["replays"] > 0


@pytest.mark.full
def test_replays_that_differ_from_eager_steps_turn_graphs_off(on_npu):
    served = serve(on_npu, miniature("llama"), fault="stale_graph")
    assert "graphs are off" in served["warnings"][0] and not served["replays"]


def test_start_up_stops_if_the_composed_form_fails_too(on_npu):
    env = {"VIRTUAL_NPU_BROKEN": "npu_swiglu=raise,silu=wrong"}
    assert (
        "npu_swiglu does not work on this device, and neither"
        in on_npu("serve", miniature("llama"), env=env)["error"]
    )


@pytest.mark.full
def test_an_operator_that_hangs_is_named(on_npu):
    env = {"VIRTUAL_NPU_BROKEN": "npu_swiglu=hang"}
    assert "trial of npu_swiglu" in on_npu("last_words", miniature("llama"), env=env, fault="impatience")


@pytest.mark.full
def test_a_trusted_operator_is_kept_whatever_it_computes(on_npu):
    env, flags = {"VIRTUAL_NPU_BROKEN": "npu_swiglu=wrong"}, settings(trusted_ops=["npu_swiglu"])
    served = on_npu("serve", miniature("llama"), *flags, env=env)
    assert not served["warnings"] and not served["plain"]


@pytest.mark.parametrize(
    ("folder", "flags"),
    [
        (lambda: miniature("deepseek_v3_2", "w8a8", **NARROW), ()),
        (lambda: rounding(miniature("deepseek_v3_2", "w8a8", **DYNAMIC)), SPARSE_C8),
        (lambda: miniature("deepseek_v3", "w8a8"), ()),
        (lambda: miniature("qwen3_moe", "w8a8"), ()),
        (lambda: miniature("qwen3_next"), ()),
        (lambda: miniature("qwen"), ()),
    ],
)
@pytest.mark.full
def test_another_order_of_rounding_passes(on_npu, folder, flags):
    report = on_npu(
        "examine",
        folder(),
        "--max-model-len",
        "512",
        "--max-num-batched-tokens",
        "64",
        *flags,
        broken="npu_*=rounded",
    )
    worst = max(report["operators"], key=lambda call: call["error"] or 0)
    print(f"ROUNDING {worst['operator']} {worst['error']:.3f}")
    assert worst["error"] > 0.002 and all(call["passed"] for call in report["operators"])


@pytest.mark.parametrize(
    ("env", "said", "graphs"),
    [
        (
            {"TASK_QUEUE_ENABLE": "2", "PYTORCH_ALLOC_CONF": "expandable_segments:True"},
            "TASK_QUEUE_ENABLE=1",
            True,
        ),
        pytest.param({"ASCEND_LAUNCH_BLOCKING": "1"}, "graphs are off", False, marks=full),
    ],
    ids=["queue and allocator", "blocking"],
)
def test_variables_that_would_stop_torch_npu(on_npu, env, said, graphs):
    served = serve(on_npu, miniature("llama"), env=env)
    (warning,) = served["warnings"]
    assert said in warning and bool(served["replays"]) == graphs
