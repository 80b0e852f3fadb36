"""Faults of the kinds that engines really have. Each spoils a loaded engine, given pytest's monkeypatch."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from ascend_zoo import kernels
from ascend_zoo.checkpoint import names
from ascend_zoo.layers import Linear, MoE, Rope, Rotation, Router, RowLinear
from ascend_zoo.layers.attention.compressed import Slots, WindowCache
from ascend_zoo.layers.attention.norm import QKNorm
from ascend_zoo.layers.attention.recurrent import GatedDeltaRule
from ascend_zoo.layers.interleaved import InterleavedLinear
from ascend_zoo.layers.moe.experts import Experts
from ascend_zoo.layers.norm import Norm
from ascend_zoo.models.deepseek_v2.mla import LatentAttention
from ascend_zoo.models.deepseek_v3_2.model import LightningIndexer
from ascend_zoo.models.deepseek_v4.attention import Attention as V4Attention
from ascend_zoo.models.deepseek_v4.attention import Compressor
from ascend_zoo.models.deepseek_v4.attention import Indexer as V4Indexer
from ascend_zoo.models.deepseek_v4.model import HashRouter
from ascend_zoo.models.deepseek_v4.streams import HyperConnection, HyperHead
from ascend_zoo.models.qwen3_next.model import GatedAttention
from ascend_zoo.quantization import shard
from ascend_zoo.runtime.device import CpuGraph, Graph
from ascend_zoo.runtime.heads.sampler import Sampler
from ascend_zoo.runtime.inputs.batches import Batches, Lengths
from tests.support.gated import Gated, Replicas, run_parity, small
from tests.support.paths import FIXTURES

# The miniatures that have each part of a model.
SPARSE = ("deepseek_v3_2", "glm5")
LATENT = (*SPARSE, "deepseek_v3", "deepseek_v2")
GROUPED = ("llama", "qwen", "qwen2", "qwen3_moe", "qwen3_next")
YARN = GROUPS = ("deepseek_v3_2", "deepseek_v3", "deepseek_v2")
ROUTED = (*LATENT, "qwen3_moe", "qwen3_next")
EVERY = (*LATENT, *GROUPED)
FORMS = ("bf16", "w8a8", "fp8")


class Fault(NamedTuple):
    seed: Callable
    models: list[str]  # each that it applies to: a miniature and its form, or a ModelSlim fixture
    speculation: str | None = None
    ranks: int = 1  # of tensor parallelism


FAULTS = {}


def fault(name, miniatures, forms=FORMS, **settings):
    def register(seed):
        models = [f"{miniature} {form}".strip() for miniature in miniatures for form in forms]
        FAULTS[name] = Fault(seed, models, **settings)
        return seed

    return register


def but(miniatures, *others):
    return [name for name in miniatures if name not in others]


def layers(gated, kind, within=""):
    found = [layer for name, layer in gated.model.find(kind).items() if within in name]
    assert found
    return found


def setting(kind, attribute, change, within=""):
    def seed(gated, patch):
        for layer in layers(gated, kind, within):
            patch.setattr(layer, attribute, change(getattr(layer, attribute)))

    return seed


def wrap(patch, owner, name, change):
    """`change` gets the method's result, then its arguments."""
    method = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **named: change(method(*given, **named), *given, **named))


fault("indexer RoPE in the other order", SPARSE)(setting(LightningIndexer, "interleaved", operator.not_))
fault("indexer RoPE in the other order in one layer", SPARSE)(
    setting(LightningIndexer, "interleaved", operator.not_, "layers.1")
)
fault("index_topk ignored", SPARSE)(setting(LightningIndexer, "index_topk", lambda _: 512))
fault("routing scale lost", LATENT)(setting(Router, "scale", lambda _: 1.0))
fault("routing bias lost", but(LATENT, "deepseek_v2"))(
    setting(Router, "e_score_correction_bias", torch.zeros_like)
)
fault("expert groups ignored", GROUPS)(setting(Router, "keep_groups", lambda _: 4))
fault("routing weights not normalised", ["qwen3_moe", "qwen3_next"])(
    setting(Router, "normalize", lambda _: False)
)
fault("YaRN softmax scale lost", YARN)(setting(LatentAttention, "scale", lambda _: 192**-0.5))
fault("rotary table ends at position 64", EVERY)(
    setting(Rope, "table", lambda table: table[torch.arange(len(table)).clamp(max=63)])
)
fault("norm bias dropped", ["qwen3_moe-w8a8"], [""])(setting(Norm, "bias", lambda _: None))
fault("dt_bias lost in one layer", ["qwen3_next"])(
    setting(GatedDeltaRule, "dt_bias", torch.zeros_like, "layers.2")
)
fault("final norm's weight not loaded", EVERY)(setting(Norm, "weight", torch.ones_like, "model.norm"))


@fault("indexer head weights negated", SPARSE)
def negated_weights(gated, patch):
    for indexer in layers(gated, LightningIndexer):
        wrap(patch, indexer.wk_weights, "parts", lambda parts, _: (parts[0], -parts[1]))


@fault("shared expert counted twice", but(ROUTED, "qwen3_moe"))
def shared_twice(gated, patch):
    for layer in layers(gated, MoE):
        if layer.merged:  # the shared experts come after the routed ones
            routed = layer.experts.count
            wrap(
                patch, layer.gate, "forward", lambda out, *_, n=routed: (out[0] * (1 + (out[1] >= n)), out[1])
            )
        else:
            wrap(patch, layer, "shared", lambda shared, *_: 2 * shared)


@fault("one expert silent in one layer", ROUTED)
def silent_expert(gated, patch):
    (router,) = layers(gated, Router, "layers.1")
    # A routing bias may keep an expert from ever being chosen. The one of middling bias gets its share.
    silent = (
        5
        if router.e_score_correction_bias is None
        else int(router.e_score_correction_bias.argsort()[len(router.e_score_correction_bias) // 2])
    )
    wrap(patch, router, "forward", lambda routed, *_: (routed[0] * (routed[1] != silent), routed[1]))


@fault("Llama 3 frequency scaling lost", ["llama"])
def unscaled_frequencies(gated, patch):
    angles = torch.arange(1024)[:, None] * 10000 ** -(torch.arange(0, 64, 2) / 64)
    patch.setattr(gated.model.model.rope, "table", torch.cat([angles.cos(), angles.sin()], -1).bfloat16())


@fault("quant_bias added twice in o_proj", but(EVERY, "qwen3_next"), ["w8a8"])
def quant_bias_twice(gated, patch):
    for layer in layers(gated, Linear, "o_proj"):
        patch.setattr(layer.method, "bias", 2 * layer.method.bias)


@fault("QKV bias dropped", ["qwen2"], ["bf16", "fp8"])  # W8A8 folds it into quant_bias
def no_qkv_bias(gated, patch):
    for layer in layers(gated, Linear, "qkv"):
        patch.setattr(layer.method, "bias", None)


@fault("query and key norms swapped", ["qwen", "qwen3_moe", "qwen3_next"])
def swapped_norms(gated, patch):
    """Before a rotation the two do not commute."""
    for q_norm, k_norm in zip(layers(gated, Norm, "q_norm"), layers(gated, Norm, "k_norm"), strict=True):
        q_norm.weight, k_norm.weight = k_norm.weight, q_norm.weight


@fault("padding rows write to stale slots", EVERY)
def stale_slots(gated, patch):
    buffer = torch.zeros(512, dtype=torch.long)

    def keep_old(slots, batches, *_):
        real = slots < batches.first_padding_slot
        old = buffer[: len(slots)]
        old[real] = slots[real]
        unused = (old > 0) & ~torch.isin(old, slots[real]) & (old[:, None] == old).triu().sum(0).eq(1)
        return torch.where(real | unused, old, slots)

    wrap(patch, Batches, "slot_mapping", keep_old)
    patch.setattr(CpuGraph, "replay", Graph.replay)  # a recording cannot hold shapes that depend on values


@fault("a block's first token is not cached", EVERY)
def lost_at_edge(gated, patch):
    def misplace(slots, batches, rows, positions):
        lost = (positions % 128 == 0) & (positions > 0)
        spare = torch.arange(len(slots)) if len(slots) <= 6 else lost.cumsum(0)
        return torch.where(lost, batches.first_padding_slot + spare, slots)

    wrap(patch, Batches, "slot_mapping", misplace)


def shorten_decodes(patch, change):
    def shorten(read, lengths, *_, **__):
        decodes = [max(change(length), 1) for length in read.kv_lengths[: lengths.num_decodes]]
        return read._replace(kv_lengths=decodes + read.kv_lengths[lengths.num_decodes :])

    wrap(patch, Lengths, "at", shorten)


@fault("a decode misses its newest key", but(EVERY, *SPARSE))  # sparse attention reads no host lengths
def short_lengths(gated, patch):
    shorten_decodes(patch, lambda length: length - 1)


@fault("state not rolled back after a rejected draft", ["qwen3_next"], speculation="ngram")
def no_rollback(gated, patch):
    states = gated.engine.runner.states
    accept = states.accept
    patch.setattr(states, "accept", lambda req_index, count, rejected: accept(req_index, count, 0))


@fault("state not restored on a prefix hit", ["qwen3_next"])
def zero_state_on_hits(gated, patch):
    states = gated.engine.runner.states

    def clear(_, schedule):
        arrived = {arrival.id for arrival in schedule.new_requests}
        for work in (work for work in schedule.scheduled if work.id in arrived and work.start):
            first = states.windows[states.requests.by_id[work.id].req_index, :, 0]
            states.copy(torch.zeros_like(first), first)

    wrap(patch, states, "update", clear)


@fault("greedy sampling reads half the vocabulary", EVERY)
def one_shard(gated, patch):
    def choose(tokens, _, logits, inputs, positions, pick, *rest):
        return logits[..., :256].argmax(-1) if pick == "greedy" else tokens

    wrap(patch, Sampler, "__call__", choose)


@fault("one all-reduce dropped", EVERY, ranks=2)
def dropped_all_reduce(gated, patch):
    patch.setattr(layers(gated, RowLinear, "o_proj")[-1], "reduce", False)


@fault("two ranks' shards of one layer swapped", EVERY, ranks=2)
def swapped_shards(gated, patch):
    layer = layers(gated, RowLinear, "o_proj")[-1]
    other = Gated(
        gated.folder, mesh=replace(gated.mesh, tp=replace(gated.mesh.tp, rank=1 - layer.ranks.rank))
    )
    patch.setattr(layer, "method", layers(other, RowLinear, "o_proj")[-1].method)


@fault("one replica's stale weights in one layer", EVERY)
def stale_replica(gated, patch):
    """Returns the engine to judge: the second of two replicas has one projection of another checkpoint."""
    stale, older = Gated(gated.folder), Gated(small(*gated.folder.name.split("-"), seed=100))
    layers(stale, RowLinear, "o_proj")[-1].method = layers(older, RowLinear, "o_proj")[-1].method
    return Replicas(gated, stale)


def misloaded(owner, name, change):
    """For a fault of loading: the engine to judge is loaded anew, with that attribute changed."""

    def seed(gated, patch):
        patch.setattr(owner, name, change(getattr(owner, name)))
        return Gated(gated.folder, mesh=gated.mesh)

    return seed


def resectioned(change):
    def wrapped(init):
        return lambda self, inputs, heads, *parts: init(self, inputs, heads, *map(change, parts))

    return misloaded(InterleavedLinear, "__init__", wrapped)


def trap(name, *models, **settings):
    """A mistake that one family invites."""
    return fault(name, models, [""], **settings)


trap("in_proj_qkv read as grouped by key head", "qwen3_5 bf16", "qwen3_5 w8a8")(
    resectioned(lambda sections: {name: [sum(sizes)] for name, sizes in sections.items()})
)
trap("in_proj_b and in_proj_a swapped", "qwen3_5 bf16")(
    resectioned(lambda sections: dict(sorted(sections.items())))
)
trap("Qwen3.5's routing weights not normalised", "qwen3_5_moe bf16")(
    setting(Router, "normalize", lambda _: False)
)
trap("w1 and w3 swapped", "minimax_m2 fp8")(
    misloaded(names, "PROJECTIONS", lambda known: known | {"w1": "up_proj", "w3": "gate_proj"})
)
trap("the routing bias beside the gate lost", "minimax_m2 bf16")(
    setting(Router, "e_score_correction_bias", torch.zeros_like)
)
trap("rms_norm_eps in the latent norm", "kimi_k2_5 int4")(
    setting(Norm, "eps", lambda _: 1e-5, "q_a_layernorm")
)
trap("int4 read as two's complement", "kimi_k2_5 int4")(
    misloaded(shard, "unpack", lambda unpack: lambda *given: unpack(*given) % 16 - 8)
)
trap("int4 read highest bits first", "kimi_k2_5 int4")(
    misloaded(
        shard, "unpack", lambda unpack: lambda *given: unpack(*given).unflatten(1, (-1, 8)).flip(2).flatten(1)
    )
)


@trap("stacked experts read with up first", "qwen3_5_moe bf16")
@torch.inference_mode()
def up_first(gated, patch):
    for experts in layers(gated, Experts):
        (gate_up,) = experts.method.gate_up
        gate_up.copy_(gate_up.roll(experts.width, 2))


@trap("value heads dealt to key heads in turn", "qwen3_5 bf16")
def dealt_value_heads(gated, patch):
    def dealt(shards, layer, _):
        """Key head h gets value heads h, h + 2 and h + 4, where it should get 3h to 3h + 2."""
        for number, v in enumerate(shards[2 : 4 * layer.count : 4]):
            first, size = v.outputs - layer.count * v.height, v.height // 3
            starts = [first + (number + layer.count * turn) * size for turn in range(3)]
            at = shards.index(v)
            shards[at : at + 1] = [replace(v, rows=slice(start, start + size)) for start in starts]
        return shards

    wrap(patch, InterleavedLinear, "shards", dealt)
    return Gated(gated.folder)


@trap("mrope_interleaved read as adjacent pairs", "qwen3_5 bf16")
def adjacent_pairs(gated, patch):
    patch.setattr(Rotation, "__call__", partialmethod(Rotation.__call__, interleaved=True))


@trap("the whole head rotated", "qwen3_5 bf16", "minimax_m2 bf16")
def whole_head_rotated(gated, patch):
    pairs = gated.model.config.head_dim // 2
    angles = torch.arange(1024)[:, None] * 10000 ** -(torch.arange(pairs) / pairs)
    patch.setattr(gated.model.model.rope, "table", torch.cat([angles.cos(), angles.sin()], -1).bfloat16())


@trap("output_gate_type applied to attention", "qwen3_5 bf16")
def swish_in_attention(gated, patch):
    """swish(gate) is gate * sigmoid(gate)."""
    (attention,) = layers(gated, GatedAttention)
    forward, gates = attention.o_proj.forward, []
    wrap(patch, attention.qkv, "heads", lambda qkv, _: gates.append(qkv[0][:, 1::2].flatten(1)) or qkv)
    patch.setattr(attention.o_proj, "forward", lambda x: forward(x * gates.pop()))


@trap("one int4 scale a row", "kimi_k2_5 int4")
@torch.inference_mode()
def first_scale_only(gated, patch):
    for experts in layers(gated, Experts):
        for _, scales, _ in (experts.method.gate_up, experts.method.down):
            scales.copy_(scales[:, :1].clone())


@trap("q and k normed head by head", "minimax_m2 bf16", "minimax_m2 w8a8")
def normed_by_head(gated, patch):
    for norm in layers(gated, QKNorm):

        def by_head(qk, norm=norm):
            normed = torch.rms_norm(qk.unflatten(1, (-1, 128)), [128], eps=norm.eps).flatten(1)
            return (normed * norm.weight).split(norm.widths, 1)

        patch.setattr(norm, "forward", by_head)


@trap("q and k normed within each rank", "minimax_m2 bf16", ranks=2)
def normed_by_rank(gated, patch):
    for norm in layers(gated, QKNorm):
        patch.setattr(norm, "mean", norm.mean.sign() / norm.mean.sign().sum(1, keepdim=True))
        patch.setattr(norm, "ranks", SimpleNamespace(size=2, all_reduce=lambda x: x))


trap("a head on two ranks counted twice in the norm", "minimax_m2 bf16", ranks=2)(
    setting(QKNorm, "mean", lambda mean: mean.sign() * mean.amax(1, keepdim=True))
)


def v4_trap(name, **settings):
    return trap(f"V4: {name}", "deepseek_v4 bf16", **settings)


def zero_sinks(sinks):
    return sinks * (torch.arange(sinks.shape[1]) >= 2)


v4_trap("sinks not loaded")(setting(V4Attention, "sinks", zero_sinks))
v4_trap("the window ends at 96 tokens")(setting(WindowCache, "seen", lambda _: 96))
v4_trap("position bias lost at ratio 4")(setting(Compressor, "position_bias", torch.zeros_like, "layers.1"))
v4_trap("position bias lost at ratio 128")(setting(Compressor, "position_bias", torch.zeros_like, "layers.2"))
v4_trap("index_topk ignored")(setting(V4Indexer, "index_topk", lambda _: 128))
v4_trap("the indexer's position bias lost")(setting(V4Indexer, "position_bias", torch.zeros_like))
v4_trap("hash table one token off")(setting(HashRouter, "tid2eid", lambda table: table.roll(1, 0)))
v4_trap("sigmoid scores")(setting(Router, "scoring", lambda _: "sigmoid", "layers.1"))
v4_trap("one Sinkhorn round")(setting(HyperConnection, "rounds", lambda _: 1))
v4_trap("hc_head takes the first stream alone")(
    setting(HyperHead, "base", lambda base: base - 100 * (torch.arange(4) > 0))
)


@v4_trap("the clamp lost")
def unclamped(gated, patch):
    for experts in layers(gated, Experts):
        patch.setattr(experts.method, "limit", None)


@v4_trap("streams mixed without the transpose")
def untransposed(gated, patch):
    post = kernels.mhc_post
    patch.setattr(kernels, "mhc_post", lambda *given: post(*given[:3], given[3].mT))


@v4_trap("layers with entries use the plain rotation")
def plain_rotation(gated, patch):
    patch.setattr(gated.model.model.compress_rope, "table", gated.model.model.rope.table)


@v4_trap("entries rotated at their last token")
def rotated_late(gated, patch):
    patch.setattr(
        Slots, "entry_rotation", lambda self, ratio, rope: Rotation(rope.table, self.entry_positions(ratio))
    )


@v4_trap("a decode's unfinished tokens are not cached")
def forgetful_ring(gated, patch):
    def only_prefills(slots, self, rows_apart):
        spare = self.to_write(self.tables.slot_mapping, self.positions, self.positions < 0, rows_apart)
        return spare if self.only_decodes else slots

    wrap(patch, Slots, "ring_slots", only_prefills)


def run_with(name, model):
    """The checks of a model's gate, on an engine with this fault."""
    return run_on_rank(None, None, name, FIXTURES / model if "-" in model else small(*model.split()))


def run_on_rank(mesh, device, name, folder):
    gated = Gated(folder, FAULTS[name].speculation, mesh=mesh)
    with pytest.MonkeyPatch.context() as patch:
        return run_parity(folder, FAULTS[name].seed(gated, patch) or gated)
