"""Blocks to host memory and back, and the order of events between the steps' stream and the copies'."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ascend_zoo.parallel import Group
from ascend_zoo.parallel.group import collectives
from ascend_zoo.runtime import device as devices
from ascend_zoo.runtime.cache import host_cache
from ascend_zoo.runtime.cache.host_cache import HostCache
from ascend_zoo.runtime.cache.kv_cache import KVCache
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.runner import all_layers
from ascend_zoo.runtime.types import Options
from tests.support.engine import load
from tests.support.families import NARROW
from tests.support.miniatures import miniature
from tests.support.streams import LateStream, note_calls

BLOCKS = 24


def filled(name, **overrides):
    """Caches, draft layer included, of random bytes."""
    caches = KVCache(all_layers(*load(miniature(name, **overrides), mtp=True)), Options(2, 64, 512, 1))
    caches.allocate(BLOCKS, 0, torch.device("cpu"))
    torch.manual_seed(0)
    for pool in caches.regions["full"] + caches.regions["state"]:
        pool[1:].random_(-128, 128)
    return caches


def contents(caches):
    """[blocks, bytes], from the tensors that the layers themselves use."""
    parts = [cache.pages.view(torch.int8).reshape(BLOCKS, -1) for cache in caches.paged.values()]
    for state in caches.states.values():
        for tensor in (state.matrices, state.tails):
            parts.append(tensor[: BLOCKS * caches.stride].view(torch.int8).reshape(BLOCKS, -1))
    return torch.cat(parts, 1)


@pytest.mark.parametrize(("name", "overrides"), [("deepseek_v3_2", NARROW), ("qwen3_next", {})])
def test_any_blocks_come_back_whole_and_no_other_changes(name, overrides):
    caches, random = filled(name, **overrides), np.random.default_rng(0)
    host = HostCache(caches, Device(), Group(), 27)
    assert len(host.slabs) > 1 and len(host.staging) < 11
    for count in (1, 5, 11, 23):
        expected, slots = contents(caches), random.permutation(27)[:count]
        sources, targets = (1 + random.permutation(BLOCKS - 1)[:count] for _ in range(2))
        expected[targets] = expected[sources]
        host.store(sources, slots)
        host.load(targets, slots)
        assert torch.equal(contents(caches), expected)


def test_neighbours_in_host_memory_share_one_copy():
    host = HostCache(filled("deepseek_v3_2", **NARROW), Device(), Group(), 64)
    assert [len(staged) for staged, _ in host.runs(np.array([2, 3, 4, 9]))] == [3, 1]


def test_pinned_memory_that_is_rounded_up_to_powers_of_two_is_counted_and_hardly_wasted():
    random = np.random.default_rng(0)
    for rows, width in zip(
        random.integers(1, 50_000, 300), random.integers(1, 90_000, 300) * 128, strict=True
    ):
        slabs = list(host_cache.slabs(int(rows), int(width)))
        assert sum(count for count, _ in slabs) == rows
        assert all(size == 2 ** math.ceil(math.log2(count * width)) for count, size in slabs)
        assert sum(size for _, size in slabs) <= (rows + 2 * math.log2(rows) + 2) * width


def test_ranks_with_the_same_cache_keep_a_share_each_and_exchange_it_after_the_load(monkeypatch):
    caches = filled("deepseek_v3_2", **NARROW)
    ranks = [HostCache(caches, Device(), Group(rank, 2), 8) for rank in range(2)]
    assert [sum(map(len, host.slabs)) for host in ranks] == [4, 4]
    sources, targets, slots = np.array([1, 2, 3]), np.array([7, 8, 9]), np.array([6, 1, 0])
    for host in ranks:
        host.store(sources, slots)
    expected, others_part = contents(caches), torch.zeros_like(ranks[1].staging[:3])
    expected[targets], others_part[1] = expected[sources], ranks[1].slabs[0][0]
    monkeypatch.setattr(collectives, "all_reduce", lambda _, result, x: x.add_(others_part.view(x.dtype)))
    events, ranks[0].stream = [], LateStream(0)
    note_calls(events, ranks[0].stream, run="queue", make_steps_wait="hold")
    note_calls(events, ranks[0].caches, read_blocks="read", write_blocks="write")
    ranks[0].exchange(ranks[0].load(targets, slots))
    assert torch.equal(contents(caches), expected)
    assert events == [
        "queue",
        "hold",
        "write",
        "read",
        "write",
    ]  # the load is out of the staging buffer first


def test_block_ids_and_staged_rows_are_touched_only_on_the_stream_and_in_turn():
    """torch frees a pinned buffer by an event on the stream that copied it, which must be the copy one."""
    host, events = HostCache(filled("deepseek_v3_2", **NARROW), Device(), Group(), 27), []
    host.stream, host.staging = LateStream(0), host.staging[:2]
    note_calls(events, host.caches, read_blocks="read", write_blocks="write")
    note_calls(events, host.device, upload="ids")
    runs = host.runs
    host.runs = lambda rows: (events.append("copy") or run for run in runs(rows))
    host.store(np.array([1, 2, 3]), np.array([0, 1, 2]))
    load = host.load(np.array([4, 5, 6]), np.array([0, 1, 2]))
    assert not events
    host.make_steps_wait(load)
    assert events == ["ids", "read", "copy"] * 2 + ["copy", "ids", "write"] * 2


def test_copies_follow_the_steps_on_a_stream_of_their_own_and_the_host_never_waits(monkeypatch):
    events = []

    def stream_called(name):
        def record_event():
            events.append(f"{name} records")
            return SimpleNamespace(name=name, query=lambda: False)

        def wait(other):
            events.append(f"{name} waits for {other.name}")

        return SimpleNamespace(name=name, record_event=record_event, wait_stream=wait, wait_event=wait)

    current = [stream_called("steps")]

    @contextmanager
    def use(stream):
        current.append(stream)
        yield
        current.pop()

    npu = SimpleNamespace(
        Stream=lambda: stream_called("copies"), current_stream=lambda: current[-1], stream=use
    )
    monkeypatch.setattr(devices, "npu", lambda: npu)
    copies = devices.NpuCopyStream()
    event = copies.run(lambda: events.append(f"work on {current[-1].name}"))
    assert not copies.is_done(event)
    copies.make_steps_wait(event)
    assert events == ["copies waits for steps", "work on copies", "copies records", "steps waits for copies"]
