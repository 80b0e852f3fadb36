"""SmolLM2 through `ascend-zoo quantize` with the real msmodelslim, then through `vllm serve`."""

import json
import math
import subprocess
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ascend_zoo.cli.quantize import quantize
from tests.gates.scored import gate_beside_transformers
from tests.lora.work import LIMITS, mix
from tests.support.adapters import ATTENTION, adapted, adapter
from tests.support.engine import Engine, load
from tests.support.miniatures import miniature, reference
from tests.support.parity import measure
from tests.support.paths import SHARED
from tests.support.serving.server import SMALL, SMOLLM, Server, command_for, prompt_sample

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
    assert kinds == {"W8A8": 30 * 5, "W8A8_DYNAMIC": 30 * 2}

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


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "targets"), [("llama", None), ("qwen2", None), ("qwen3_moe", " ".join(ATTENTION))]
)
def test_an_adapter_for_the_float_model_works_on_its_smoothed_w8a8(name, targets, tmp_path):
    """PEFT cannot read the result, so the adapter must leave it as near to the float model as before."""
    source, text = miniature(name), tmp_path / "text.txt"
    text.write_text("Rivers carry silt to the sea, where it settles in layers.\n" * 20)
    quantize(str(source), tmp_path / "w8a8", calibration=text)
    folder = adapter(source, "all", targets)

    def errors():
        model, _ = load(tmp_path / "w8a8", lora=LIMITS)
        samples = mix(Engine(model), [folder, None, folder, None], 24)
        return measure(adapted(source, folder), samples[folder]), measure(reference(source), samples[None])

    tuned, plain = (parity.error for parity in errors())
    save_file({}, tmp_path / "w8a8/optional/smooth_scales.safetensors")
    print(f"LORA on W8A8 {name}: {tuned:.4f}, base {plain:.4f}, without the scales {errors()[0].error:.4f}")
    assert tuned < 1.6 * plain < errors()[0].error / 2
