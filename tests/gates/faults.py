"""Faults of the kinds that engines really have. Each spoils a loaded engine, given pytest's monkeypatch."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ascend_zoo.layers import Linear, MoE, Rope, Router
from ascend_zoo.layers.mla import LatentAttention
from ascend_zoo.layers.norm import Norm
from ascend_zoo.layers.recurrent import DeltaMemory
from ascend_zoo.layers.sparse import Indexer
from ascend_zoo.runtime.batches import Batches, Lengths
from ascend_zoo.runtime.device import CpuGraph, Graph
from ascend_zoo.runtime.sampler import Sampler


class Fault(NamedTuple):
    seed: Callable
    model: str  # a miniature and its form, or a ModelSlim fixture
    place: str | None  # where the gate must say it is. None: in no layer of a lone request
    speculation: str | None = None


FAULTS = {}


def fault(name, *settings):
    def register(seed):
        FAULTS[name] = Fault(seed, *settings)
        return seed

    return register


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


other_pairs = setting(Indexer, "interleaved", lambda interleaved: not interleaved)
fault("indexer RoPE interleaved", "deepseek_v3_2 bf16", "0, attention")(other_pairs)
fault("indexer RoPE interleaved, W8A8", "deepseek_v3_2 w8a8", "0, attention")(other_pairs)
fault("indexer RoPE by halves in one layer", "glm5 bf16", "1, attention")(
    setting(Indexer, "interleaved", lambda _: False, "layers.1")
)
fault("index_topk ignored", "deepseek_v3_2 bf16", "0, attention")(setting(Indexer, "count", lambda _: 512))
fault("routing scale lost", "deepseek_v3_2 w8a8", "1, MLP")(setting(Router, "scale", lambda _: 1.0))
fault("routing bias lost", "deepseek_v3 bf16", "1, MLP")(setting(Router, "steering", torch.zeros_like))
fault("expert groups ignored", "deepseek_v2 bf16", "1, MLP")(setting(Router, "keep_groups", lambda _: 4))
fault("routing weights not normalised", "qwen3_moe bf16", "0, MLP")(
    setting(Router, "normalize", lambda _: False)
)
fault("YaRN softmax scale lost", "deepseek_v3 bf16", "0, attention")(
    setting(LatentAttention, "scale", lambda _: 192**-0.5)
)
fault("rotary table ends at the original length", "deepseek_v2 w8a8", "0, attention")(
    setting(Rope, "table", lambda table: table[torch.arange(len(table)).clamp(max=63)])
)
fault("norm bias dropped", "qwen3_moe-w8a8", "0, attention")(setting(Norm, "bias", lambda _: None))
fault("dt_bias lost in one layer", "qwen3_next w8a8", "2, attention")(
    setting(DeltaMemory, "dt_bias", torch.zeros_like, "layers.2")
)
fault("final norm's weight not loaded", "qwen bf16", None)(
    setting(Norm, "weight", torch.ones_like, "model.norm")
)


@fault("indexer head weights negated", "deepseek_v32-w8a8", "0, attention")
def negated_weights(gated, patch):
    for indexer in layers(gated, Indexer):
        wrap(patch, indexer.wk_weights, "parts", lambda parts, _: (parts[0], -parts[1]))


@fault("shared expert counted twice", "deepseek_v3_2 bf16", "1, MLP")
def shared_twice(gated, patch):
    for layer in layers(gated, MoE):
        wrap(patch, layer, "shared", lambda shared, *_: 2 * shared)


@fault("one expert silent in one layer", "qwen3_moe w8a8", "1, MLP")
def silent_expert(gated, patch):
    (router,) = layers(gated, Router, "layers.1")
    wrap(patch, router, "forward", lambda routed, *_: (routed[0] * (routed[1] != 5), routed[1]))


@fault("Llama 3 frequency scaling lost", "llama bf16", "0, attention")
def unscaled_frequencies(gated, patch):
    angles = torch.arange(1024)[:, None] * 10000 ** -(torch.arange(0, 64, 2) / 64)
    patch.setattr(gated.model.model.rope, "table", torch.cat([angles.cos(), angles.sin()], -1).bfloat16())


@fault("quant_bias added twice in o_proj", "llama w8a8", "0, attention")
def quant_bias_twice(gated, patch):
    for layer in layers(gated, Linear, "o_proj"):
        patch.setattr(layer.method, "bias", 2 * layer.method.bias)


@fault("QKV bias dropped", "qwen2 bf16", "0, attention")
def no_qkv_bias(gated, patch):
    for layer in layers(gated, Linear, "qkv"):
        patch.setattr(layer.method, "bias", None)


@fault("query and key norms swapped", "qwen bf16", "0, attention")
def swapped_norms(gated, patch):
    """Before a rotation the two do not commute."""
    for q_norm, k_norm in zip(layers(gated, Norm, "q_norm"), layers(gated, Norm, "k_norm"), strict=True):
        q_norm.weight, k_norm.weight = k_norm.weight, q_norm.weight


@fault("padding rows write to stale slots", "llama bf16", None)
@fault("padding rows write to stale slots, sparse MLA", "deepseek_v3_2 bf16", None)
def stale_slots(gated, patch):
    buffer = torch.zeros(512, dtype=torch.long)

    def keep_old(slots, batches, *_):
        real = slots < batches.first_spare_slot
        old = buffer[: len(slots)]
        old[real] = slots[real]
        unused = (old > 0) & ~torch.isin(old, slots[real]) & (old[:, None] == old).triu().sum(0).eq(1)
        return torch.where(real | unused, old, slots)

    wrap(patch, Batches, "slots", keep_old)
    patch.setattr(CpuGraph, "replay", Graph.replay)  # a recording cannot hold shapes that depend on values


@fault("a block's first token is not cached", "llama bf16", "0, attention")
def lost_at_edge(gated, patch):
    def misplace(slots, batches, rows, positions):
        lost = (positions % 128 == 0) & (positions > 0)
        spare = torch.arange(len(slots)) if len(slots) <= 6 else lost.cumsum(0)
        return torch.where(lost, batches.first_spare_slot + spare, slots)

    wrap(patch, Batches, "slots", misplace)


def shorten_decodes(patch, change):
    def shorten(read, lengths, *_, **__):
        decodes = [max(change(length), 1) for length in read.kv_lengths[: lengths.decodes]]
        return read._replace(kv_lengths=decodes + read.kv_lengths[lengths.decodes :])

    wrap(patch, Lengths, "at", shorten)


@fault("a decode misses its newest key", "llama bf16", "0, attention")
def short_lengths(gated, patch):
    shorten_decodes(patch, lambda length: length - 1)


@fault("state not rolled back after a rejected draft", "qwen3_next bf16", "0, attention", "ngram")
def no_rollback(gated, patch):
    states = gated.engine.runner.states
    accept = states.accept
    patch.setattr(states, "accept", lambda inputs, accepted: accept(inputs, inputs.drafts))


@fault("state not restored on a prefix hit", "qwen3_next bf16", "0, attention")
def zero_state_on_hits(gated, patch):
    states = gated.engine.runner.states

    def clear(_, schedule):
        arrived = {arrival.id for arrival in schedule.arrivals}
        for work in (work for work in schedule.work if work.id in arrived and work.start):
            first = states.windows[states.table.by_id[work.id].seat, :, 0]
            states.copy(torch.zeros_like(first), first)

    wrap(patch, states, "update", clear)


@fault("greedy sampling reads half the vocabulary", "llama bf16", None)
def one_shard(gated, patch):
    def choose(tokens, _, logits, inputs, positions, pick):
        return logits[..., :256].argmax(-1) if pick == "greedy" else tokens

    wrap(patch, Sampler, "__call__", choose)
