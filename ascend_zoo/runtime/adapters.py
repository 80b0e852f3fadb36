"""Which LoRA adapters are in host memory, and which of those have a slot on the device."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.adapter import read_adapter
from ascend_zoo.checkpoint.errors import some
from ascend_zoo.layers import CausalLM
from ascend_zoo.layers.lora import LowRank
from ascend_zoo.parallel import Group
from ascend_zoo.runtime.requests import NO_ADAPTER, Requests
from ascend_zoo.runtime.types import Adapter, Schedule


@dataclass(eq=False)
class Loaded:
    path: str
    contents: dict[LowRank, list[Tensor]]  # what a slot holds, in each layer that the adapter changes


class Adapters:
    """All `peers` make the same calls in the same order, so they hold the same adapters."""

    def __init__(self, model: CausalLM, table: Requests, peers: Group) -> None:
        assert model.lora
        self.limits, self.format, self.table, self.peers = model.lora, model.format, table, peers
        self.layers, device = list(model.find(LowRank).values()), table.device.torch
        self.numbers = torch.arange(self.limits.slots, device=device)[:, None]
        self.unused = torch.ones(
            table.options.max_tokens, self.limits.slots, 1, dtype=torch.bool, device=device
        )
        for layer in self.layers:
            layer.unused = self.unused
        self.paths: dict[int, str] = {}  # the latest for each id that was added and not removed
        self.pinned: set[int] = set()
        self.loaded: OrderedDict[int, Loaded] = OrderedDict()  # the least recently used first
        self.slots: list[Loaded | None] = [None] * self.limits.slots
        self.users: dict[str, int] = {}  # each running request's adapter
        self.refused: dict[str, str] = {}  # requests that run as the base until the scheduler fails them

    def select(self, slots: Tensor) -> None:
        """On the device: tell the layers each token's slot, [T]."""
        self.unused[: len(slots)].copy_(slots[:, None, None] != self.numbers)

    def add(self, adapter: Adapter) -> None:
        """Bring an adapter into host memory. A refusal changes nothing."""
        path = adapter.path if adapter.reload else self.paths.get(adapter.id, adapter.path)
        if adapter.reload or adapter.id not in self.loaded or self.loaded[adapter.id].path != path:
            self.loaded[adapter.id] = self.read(path)
        self.paths[adapter.id] = path
        self.loaded.move_to_end(adapter.id)
        self.trim(adapter.id)

    def remove(self, number: int) -> bool:
        """Requests that run with it keep it until they end."""
        known = self.paths.pop(number, None) is not None
        self.pinned.discard(number)
        self.trim()
        return known

    def pin(self, number: int) -> bool:
        """Keep it in host memory, and take its slot only if a step needs them all."""
        if known := number in self.listed():
            self.pinned.add(number)
        return known

    def listed(self) -> set[int]:
        return self.loaded.keys() & self.paths

    def trim(self, *spared: int) -> None:
        needed = {*spared, *self.pinned, *self.users.values()}
        for number in [number for number in self.loaded if number not in needed]:
            if len(self.loaded) > self.limits.kept or number not in self.paths:
                del self.loaded[number]

    def read(self, path: str) -> Loaded:
        """Every peer succeeds, or every peer raises the same error."""
        contents, fault, modules = {}, None, set[str]()
        try:
            if change := self.format.changed_inputs:
                raise CheckpointError(
                    f"the base was {change} when it was quantized, so its layers no longer get the inputs "
                    "that the adapter knows; serve the float base, or merge the adapter and then quantize"
                )
            factors = read_adapter(path, self.limits.rank)
            modules = set(factors)
            for layer in self.layers:
                if pair := layer.arrange(factors):
                    staged = (self.table.device.host_buffer(*x.shape, dtype=layer.a.dtype) for x in pair)
                    contents[layer] = list(map(Tensor.copy_, staged, pair))
        except Exception as error:  # whatever a stranger's files hold, the engine must go on
            fault = str(error) if isinstance(error, CheckpointError) else f"it cannot be read ({error!r})"
        adapted = {part.weights.name for layer in contents for part in layer.parts}
        outcomes = self.peers.gather_objects((fault, adapted))
        fault = next((fault for fault, _ in outcomes if fault), None)
        if not fault and (strays := sorted(modules.difference(*(names for _, names in outcomes)))):
            fault = (
                f"this model takes no adapter on {some(strays, 3)}. Check that it was made for this base, "
                "and leave routed experts, routers and kv_b_proj out of target_modules"
            )
        if fault:
            raise CheckpointError(f"The LoRA adapter {path} is refused: {fault}")
        return Loaded(path, contents)

    def update(self, schedule: Schedule) -> None:
        """Load what arrivals bring, and give each request of the step its slot."""
        for name in [*schedule.departures, *(arrival.id for arrival in schedule.arrivals)]:
            self.users.pop(name, None)
            self.refused.pop(name, None)
        for arrival in schedule.arrivals:
            if arrival.adapter:
                try:
                    self.add(arrival.adapter)
                    self.users[arrival.id] = arrival.adapter.id
                except CheckpointError as error:
                    self.refused[arrival.id] = str(error)
        needed = sorted({self.users[work.id] for work in schedule.work if work.id in self.users})
        slots = {number: self.slot(number, needed) for number in needed}
        for work in schedule.work:
            slot = slots[self.users[work.id]] if work.id in self.users else NO_ADAPTER
            self.table.adapter_slot[self.table.by_id[work.id].seat] = slot
        self.trim()

    def slot(self, number: int, needed: list[int]) -> int:
        """Copies queue behind the step in flight, so that step still reads what the slot held."""
        self.loaded.move_to_end(number)
        if (adapter := self.loaded[number]) not in self.slots:
            spare = [
                self.loaded[n] for n in sorted(self.loaded, key=self.pinned.__contains__) if n not in needed
            ]
            stale = [held for held in self.slots if held not in self.loaded.values()]
            if not (choices := stale + [held for held in spare if held in self.slots]):
                raise ValueError(f"A step has {len(needed)} adapters, and there are {len(self.slots)} slots")
            slot = self.slots.index(choices[0])
            self.slots[slot] = adapter
            for layer in self.layers:
                if layer in adapter.contents:
                    for target, source in zip((layer.a, layer.b), adapter.contents[layer], strict=True):
                        target[slot].copy_(source, non_blocking=True)
                else:
                    layer.a[slot].zero_()
        return self.slots.index(adapter)
