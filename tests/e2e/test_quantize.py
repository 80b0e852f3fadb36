"""SmolLM2 through `ascend-zoo quantize` with the real msmodelslim, then through `vllm serve`."""

import json
import math
import subprocess
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.gates.scored import gate_beside_transformers
from tests.support.paths import SHARED
from tests.support.server import SMALL, SMOLLM, Server, command_for, prompt_sample

DATA = SHARED / "data" / "eval"
PAGES, WINDOW = 12, 384


def wikitext():
    """The first tokens of the first pages."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    pages = (DATA / "wikitext2_raw_test.jsonl").read_text().splitlines()[:PAGES]
    return [tokenizer.encode(json.loads(page)["page"][:4000])[:WINDOW] for page in pages]


@torch.inference_mode()
def float_perplexity(windows):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    return torch.stack([model(row, labels=row).loss for row in torch.tensor(windows).split(1)]).mean().exp()


@pytest.mark.full
@pytest.mark.shared
@pytest.mark.parametrize("text", ["gsm8k", pytest.param("default", marks=pytest.mark.timeout(2400))])
def test_w8a8_keeps_perplexity_within_3_percent_and_passes_its_gate(text, tmp_path):
    """The default text takes minutes here. A few sums are quicker, and no nearer to WikiText."""
    folder, sums, windows = tmp_path / "w8a8", tmp_path / "sums.jsonl", wikitext()
    sums.write_text("\n".join((DATA / "gsm8k_train_first32.jsonl").read_text().splitlines()[:10]))
    flags = ["--calibration", sums] if text == "gsm8k" else []
    subprocess.run([*command_for("cpu", "ascend-zoo"), "quantize", SMOLLM, folder, *flags], check=True)
    description = json.loads((folder / "quant_model_description.json").read_text())
    kinds = Counter(kind for name, kind in description.items() if name.endswith("_proj.weight"))
    assert kinds == {"W8A8": 30 * 6, "W8A8_DYNAMIC": 30}

    with Server(folder, *SMALL, wait=False) as server:
        expected = float_perplexity(windows).item()  # while the server starts
        server.wait_until_ready()
        answers = [server.complete(window, 1, prompt_logprobs=0) for window in windows]
        reply = server.chat("What is the capital of France?", temperature=0, max_tokens=12)
        (tmp_path / "gate").mkdir()
        flags = ("--reference", SMOLLM, "--max-num-seqs", 6)
        report, scores, _ = gate_beside_transformers(server, tmp_path / "gate", *flags)
    logprobs = [value for sample in map(prompt_sample, windows, answers) for value in sample.logprobs]
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    print(f"PERPLEXITY over {len(logprobs)} tokens: float {expected:.3f}, W8A8 {perplexity:.3f}")
    assert perplexity == pytest.approx(expected, rel=0.03)
    assert "Paris" in reply["content"]
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert {"KL, decode", "top-1 agreement", "wikitext word_perplexity"} <= passed and len(scores) == 4
