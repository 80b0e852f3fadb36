"""`ascend-zoo gate` with an engine that it starts itself. test_llama.py has --url and the tasks."""

import json
import os
import shutil
import subprocess
from unittest.mock import patch

import psutil
import pytest
import yaml

from ascend_zoo.gates.parity.localise import NAME
from ascend_zoo.gates.spec import MODELS
from tests.gates.scored import plain_lm_eval
from tests.support.gated import altered, run_command, small
from tests.support.miniatures import SPARSE_C8
from tests.support.serving.server import LEAN, SMALL, Server, command_for, session, speculate

LIMITS = ("--max-model-len", "320", "--max-num-seqs", "12", "--max-num-batched-tokens", "160", *LEAN)


def gate(folder, *arguments):
    """The exit status, the report and its checks by name. No process may outlive the command."""
    with patch.object(os, "killpg", wraps=os.killpg) as kill:
        status = run_command(*arguments, *LIMITS, "--output", folder / "report.json")
    left = list(session(kill.call_args.args[0]))
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(left, 10)[1])
    report = json.loads((folder / "report.json").read_text())
    return status, report, {check["name"]: check for check in report["checks"]}


@pytest.mark.full
def test_a_fail_names_the_layer_and_every_stage_reports(tmp_path, capsys):
    """The reference's shared expert is three times as strong, and a random draft is seldom right."""
    folder = small("deepseek_v3_2")
    other = altered(folder, tmp_path / "other", "model.layers.1.mlp.shared_experts.down_proj.weight", 3)
    spec = yaml.safe_load((MODELS / "deepseek_v3_2" / "gate.yaml").read_text())
    del spec["checkpoints"][0]["tasks"]
    (tmp_path / "gate.yaml").write_text(yaml.dump(spec))
    files = ("--reference", other, "--gate", tmp_path / "gate.yaml", "--as", "DeepSeek-V3.2")
    status, report, checks = gate(tmp_path, folder, *files, *speculate("mtp", 1), "--seed", 5)

    assert (status, report["verdict"], report["format"], report["seeds"]["parity"]) == (1, "failed", 1, 5)
    assert checks[NAME]["note"] == "layer 1, MLP" and "layer 1, MLP" in capsys.readouterr().out
    assert max(checks[NAME]["details"]["scores"][:3]) < 2.5
    assert checks["prefix hits past 2 x index_topk"]["status"] == "failed"
    assert checks["published scores"]["status"] == checks["retrieval"]["status"] == "not checked"
    draft = checks["draft position 1"]
    assert draft["status"] == "failed" and draft["count"] > 100 and draft["value"] < 0.1
    assert report["engine"]["speculation"] == "mtp" and report["device"] and report["versions"]["vllm"]


@pytest.mark.full
def test_sparse_attentions_int8_caches_pass_on_two_ranks_with_drafts(tmp_path):
    flags = (*SPARSE_C8, "-tp", 2, *speculate("mtp", 2))
    status, report, _ = gate(tmp_path, small("deepseek_v3_2"), "--parity-only", *flags)
    assert (status, report["engine"]["int8_caches"]) == (0, ["latents", "keys"])


@pytest.mark.full
def test_a_hybrid_on_two_ranks_needs_no_tokenizer_to_name_the_layer(tmp_path):
    folder = tmp_path / "bare"
    shutil.copytree(small("qwen3_next"), folder, ignore=shutil.ignore_patterns("tok*"))
    other = altered(folder, tmp_path / "other", "model.layers.2.linear_attn.out_proj.weight", 2)
    status, _, checks = gate(tmp_path, folder, "--parity-only", "--reference", other, "-tp", 2, "-ep")
    assert (status, checks[NAME]["note"]) == (1, "layer 2, attention")
    assert checks["prefix hits"]["status"] == "failed" and "published scores" not in checks


@pytest.mark.full
def test_replicas_that_share_experts_pass_and_serve_lm_eval(tmp_path):
    folder = small("qwen3_moe")
    with Server(folder, "-dp", "2", "--enable-expert-parallel", "--api-server-count", "1", *SMALL) as server:
        flags = ("--url", server.client.base_url, "--max-num-seqs", 6)
        saved, report = tmp_path / "saved", tmp_path / "report.json"
        assert run_command(folder, *flags, "--parity-only", "--save-reference", saved) == 0
        assert run_command(folder, *flags, "--reference", saved, "--output", report) == 1
        assert json.loads(report.read_text())["verdict"] == "partly checked"  # it has no score
        for backend in ("local-completions", "local-chat-completions"):
            (tmp_path / backend).mkdir()
            before = server.metric("request_success_total")
            plain_lm_eval(tmp_path / backend, backend, server)
            assert server.metric("request_success_total") >= before + 4


@pytest.mark.full
def test_the_installed_command_passes_a_sound_model():
    command = [*command_for("cpu", "ascend-zoo"), "gate", small("llama", "w8a8"), "--parity-only", *SMALL]
    assert "\nPASSED: 17 passed" in subprocess.check_output(command, text=True)
