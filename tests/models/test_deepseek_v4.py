import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ascend_zoo.checkpoint import CheckpointError, Files
from ascend_zoo.kernels.mhc import FUSED_MHC
from ascend_zoo.kernels.table import bound, use_plain
from ascend_zoo.models.deepseek_v4.attention import Indexer
from ascend_zoo.runtime.cache.kv_cache import KVCache
from ascend_zoo.runtime.types import Options, Sampling
from tests.support.drafts import v4_mtp_logits
from tests.support.engine import Engine, Unrecorded, load, plan, random_tokens, scored
from tests.support.families import V4_WITHOUT_CHOICES, Coached, check_drafts, check_reload, last
from tests.support.miniatures import INT8_CACHES, miniature, reference, widened
from tests.support.paths import SHARED
from tests.support.quantized import Export
from tests.support.serving.server import assert_parity

full = pytest.mark.full
v4 = partial(miniature, "deepseek_v4")
WARM = scored(temperature=1.0, seed=0)


def check_past_every_edge(folder, **settings):
    """Chunks end inside entries. The long request passes 4 x index_topk, and decodes past 256 tokens."""
    engine = Engine(*load(folder, **settings), max_tokens=90)
    short, long = engine.generate([random_tokens(2, 0), random_tokens(245, 1)], 24, WARM)
    assert engine.graph_rows[-1]
    assert_parity(folder, short=[short.sample], late=[last(long, 130)], decodes=[last(long, 24)])


def test_parity():
    check_past_every_edge(v4())


def test_parity_of_the_makers_fp8_and_fp4():
    check_past_every_edge(v4("fp8"))


@full
@pytest.mark.parametrize("form", ["widened", "w8a8", "float16", "pro"])
def test_parity_of_other_forms(form):
    folder, settings = {
        "widened": lambda: (widened(v4("fp8")), {"fp8_weights": "bf16"}),
        "w8a8": lambda: (v4("w8a8"), {}),
        "float16": lambda: (v4(), {"dtype": torch.float16}),
        "pro": lambda: (v4(compress_ratios=[128, 128, 4, 0], num_hash_layers=3, sliding_window=96), {}),
    }[form]()
    check_past_every_edge(folder, **settings)


@full
def test_parity_of_w4a8(tmp_path):
    export = Export(v4()).quantize("W4A8_DYNAMIC", r"\.experts\.")
    export.quantize("W8A8_DYNAMIC", r"shared_experts|attn\.w(q_a|q_b|kv|o_a|o_b)$|indexer\.wq_b")
    check_past_every_edge(export.write(tmp_path / "w4a8"))


@full
def test_parity_with_the_streams_mixed_by_separate_operators():
    with bound("host"):
        use_plain(FUSED_MHC)
        check_past_every_edge(v4())


def test_transformers_reads_the_published_names_as_the_reference_does():
    tokens = torch.tensor([random_tokens(140, 0)])
    theirs, report = AutoModelForCausalLM.from_pretrained(v4(), dtype=torch.float32, output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    with torch.no_grad():
        expected = theirs(tokens).logits[0].log_softmax(-1)
    assert (reference(v4()).logprobs(tokens[0].tolist()) - expected).abs().median() < 1e-4


def test_fp4_is_read_as_compressed_tensors_reads_it():
    from compressed_tensors.compressors import unpack_fp4_from_uint8

    name, (file,) = "layers.1.ffn.experts.3.w2", v4("fp8").glob("*.safetensors")
    codes, scales = (load_file(file)[f"{name}.{part}"] for part in ("weight", "scale"))
    values = unpack_fp4_from_uint8(codes.view(torch.uint8), 256, 128)
    expected = values * torch.ldexp(torch.ones(()), scales.view(torch.uint8).int() - 127).repeat_interleave(
        32, 1
    )
    stored = Files(v4("fp8"), (128, 128)).stored["model.layers.1.mlp.experts.3.down_proj.weight"]
    assert stored.read().equal(expected) and len(values.unique()) == 15
    assert stored.read(slice(8, 24), slice(48, 112)).equal(expected[8:24, 48:112])


def test_prefix_hits_and_preemption():
    """A hit at 256 starts an entry of each kind. The sparse one pools four tokens of the block before."""
    engine, prefix = Engine(*load(v4()), prefix_caching=True, max_tokens=300), random_tokens(280, 0)
    engine.generate([prefix], 1)
    job = engine.add(prefix[:257], 26, Sampling(logprobs=0, temperature=1.0, seed=0))
    while len(job.output) < 13 and not job.has_nan:
        engine.step()
    engine.preempt(job)
    engine.drain()
    assert (job.hit, job.admissions) == (256, 2)
    assert_parity(v4(), hit=[job.sample])


@full
def test_the_indexer_chooses_transformers_entries_in_chunks_and_in_decode():
    model, _ = load(v4())
    (indexer,), ours, theirs = model.find(Indexer).values(), {}, []

    def record(_, arguments, chosen):
        for position, row in zip(arguments[2].positions.tolist(), chosen.tolist(), strict=True):
            ours[position] = set(row[: (position + 1) // 4])

    indexer.register_forward_hook(record)
    (job,) = Engine(model, device=Unrecorded(), max_tokens=75).generate([random_tokens(290, 2)], 10)
    expected = reference(v4()).model()
    hooked = expected.model.layers[1].self_attn.compressor.indexer
    with hooked.register_forward_hook(lambda _, __, chosen: theirs.extend(chosen[0].tolist())):
        expected(torch.tensor([job.tokens[:-1]]))
    assert all(ours[t] == set(theirs[t]) - {-1} == set(range((t + 1) // 4)) for t in range(131))
    # Rounding swaps a few near the cut. Chance would leave about half in common.
    common = np.array([len(ours[t] & set(theirs[t])) for t in range(200, len(theirs))]) / 32
    assert common.mean() > 0.95 and np.quantile(common, 0.05) > 0.85


def test_mtp():
    model, proposer = load(v4(), mtp=True)
    check_drafts(model, proposer.draft, partial(v4_mtp_logits, v4()), lengths=(5,), choices=True)


@full
def test_mtp_as_its_window_slides():
    folder = v4(**V4_WITHOUT_CHOICES)
    model, proposer = load(folder, mtp=True)
    check_drafts(model, proposer.draft, partial(v4_mtp_logits, folder), lengths=(125,))


@pytest.mark.parametrize("drafts", [3, pytest.param(7, marks=full)])
def test_rejected_drafts_that_straddle_an_entrys_edge_leave_no_trace(drafts):
    """Steps accept 0, 1, 2, ... drafts around token 128, and the rejected ones are other tokens."""
    model, proposer = load(v4(**V4_WITHOUT_CHOICES), mtp=True)
    prompt, hot = random_tokens(125, 0), scored(temperature=100.0, seed=0, prompt_logprobs=None)
    (plain,) = Engine(model).generate([prompt], 48, hot)
    coached = Coached(proposer.draft, {prompt[0]: plain.tokens})
    (job,) = Engine(model, coached, device=Unrecorded(), drafts=drafts).generate([prompt], 38, hot)
    assert job.accepted[: drafts + 1] == list(range(drafts + 1))
    assert job.output == plain.output[:38]
    assert np.abs(np.subtract(job.logprobs, plain.logprobs[:38])).max() < 0.08
    assert_parity(v4(**V4_WITHOUT_CHOICES), drafted=[job.sample])


@full
def test_drafting_up_to_the_length_limit_stays_out_of_other_blocks():
    engine = Engine(*load(v4(), mtp=True), drafts=3, max_length=128)
    jobs = engine.generate([random_tokens(118, seed) for seed in range(2)], 20)
    assert [len(job.tokens) for job in jobs] == [128, 128]
    assert_parity(v4(), limited=[job.sample for job in jobs])
    assert not any(region[0].any() for region in engine.runner.caches.regions["full"])


@full
def test_weights_are_replaced_under_running_graphs():
    check_reload(v4(), v4(seed=1), mtp=True)


@pytest.mark.shared
@pytest.mark.parametrize(("name", "regions"), [("Flash", 7), ("Pro", 10)])
def test_a_long_request_holds_its_entries_and_one_window(name, regions, tmp_path):
    config = json.loads((SHARED / f"data/configs/DeepSeek-V4-{name}/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_routed_experts": 6}))
    (model,) = plan(tmp_path).layers
    caches = KVCache(model.find(torch.nn.Module), Options(max_requests=1, max_tokens=128, max_length=1 << 20))
    ratios = config["compress_ratios"]
    entries = 2 * ((512 + 128) * ratios.count(4) / 4 + 512 * ratios.count(128) / 128)
    per_token = (caches.bytes_for(1 << 20) - caches.bytes_for(1 << 19)) / (1 << 19)
    assert entries <= per_token == regions * 1024 + 128 < 1.07 * entries
    assert caches.bytes_for(1 << 20) - per_token * (1 << 20) < 100 << 20


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"int8_caches": INT8_CACHES}, "int8 caches"),
        ({"aux_layers": (0,)}, "a draft with its own checkpoint"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"hc_mult": 2}, "hc_mult"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(settings, words):
    with pytest.raises((ValueError, CheckpointError), match=words):
        plan(v4(), **settings)


def test_more_drafts_than_a_ring_can_take_back_are_refused():
    with pytest.raises(ValueError, match="at most 7 drafts"):
        Engine(*load(v4(), mtp=True), drafts=8)


def test_a_hash_table_that_names_no_expert_is_refused(tmp_path):
    export = Export(v4())
    export.tensors["layers.0.ffn.gate.tid2eid"] = export.tensors["layers.0.ffn.gate.tid2eid"] + 1
    with pytest.raises(CheckpointError, match="tid2eid names experts that do not exist"):
        load(export.write(tmp_path / "bad"))
