"""Which LoRA adapters are in host memory, and which of those have a slot on the device."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor

from ascend_zoo.checkpoint import CheckpointError
from ascend_zoo.checkpoint.adapter import for_base, read_adapter
from ascend_zoo.checkpoint.errors import some
from ascend_zoo.layers.lora import LowRank
from ascend_zoo.parallel import Group
from ascend_zoo.runtime.inputs.requests import NO_ADAPTER, Requests
from ascend_zoo.runtime.model import Model
from ascend_zoo.runtime.types import Schedule

Contents = dict[LowRank, list[Tensor]]  # what a slot holds, in each layer that the adapter changes


class Adapters:
    """All `peers` make the same calls in the same order, so they hold the same adapters.

    An adapter is known by its version, a hash of its contents. Names and folders can get new contents.
    """

    def __init__(self, model: Model, table: Requests, peers: Group) -> None:
        assert model.lora
        self.model, self.limits, self.table, self.peers = model, model.lora, table, peers
        self.layers, device = list(model.find(LowRank).values()), table.device.torch
        self.numbers = torch.arange(self.limits.slots, device=device)[:, None]
        self.unused = torch.ones(
            table.options.max_tokens, self.limits.slots, 1, dtype=torch.bool, device=device
        )
        for layer in self.layers:
            layer.register_runtime_tensors(unused=self.unused)
        self.pinned: set[int] = set()
        self.loaded: OrderedDict[int, Contents] = OrderedDict()  # the least recently used first
        self.slots: list[int | None] = [None] * self.limits.slots
        self.users: dict[str, int] = {}  # the version that each request has begun with, or was promised
        self.refused: dict[str, str] = {}  # requests that run as the base until the scheduler fails them

    def select(self, slots: Tensor) -> None:
        """On the device: tell the layers each token's slot, [T]."""
        self.unused[: len(slots)].copy_(slots[:, None, None] != self.numbers)

    def add(self, path: str, waiting: Mapping[str, int] | None = None) -> int:
        """Read a folder into host memory, and give its version. A refusal changes nothing.

        `waiting` requests keep their versions in memory, since those may no longer be on the disk.
        """
        version, self.loaded[version] = self.read(path)
        self.users |= waiting or {}
        self.loaded.move_to_end(version)
        self.trim()
        return version

    def remove(self, version: int) -> None:
        """Requests that run with it keep it until they end."""
        self.pinned.discard(version)
        if version not in self.users.values():
            self.loaded.pop(version, None)

    def pin(self, version: int) -> bool:
        """Keep it in host memory, and take its slot only if a step needs them all."""
        if known := version in self.loaded:
            self.pinned.add(version)
        return known

    def trim(self) -> None:
        """Versions that requests need stay, and the latest other one, even beyond --max-cpu-loras."""
        needed = self.pinned | set(self.users.values())
        idle = [version for version in self.loaded if version not in needed]
        for version in idle[: -max(self.limits.kept - len(needed), 1)]:
            del self.loaded[version]

    def read(self, path: str, wanted: int | None = None) -> tuple[int, Contents]:
        """Every peer succeeds, or every peer raises the same error."""
        contents, fault, modules, version = {}, None, set[str](), 0
        try:
            file = read_adapter(path, self.limits.rank)
            factors, modules, version = (
                for_base(file.factors, self.model.format),
                set(file.factors),
                file.version,
            )
            self.check_tables(file.tables)
            for layer in self.layers:
                if pair := layer.arrange(factors):
                    staged = (self.table.device.host_buffer(*x.shape, dtype=layer.a.dtype) for x in pair)
                    contents[layer] = list(map(Tensor.copy_, staged, pair))
        except Exception as error:  # whatever a stranger's files hold, the engine must go on
            fault = str(error) if isinstance(error, CheckpointError) else f"it cannot be read ({error!r})"
        adapted = {part.weights.name for layer in contents for part in layer.parts}
        faults, versions, names = zip(*self.peers.gather_objects((fault, version, adapted)), strict=True)
        fault = next(filter(None, faults), None)
        if not fault and (strays := sorted(modules.difference(*names))):
            fault = (
                f"this model takes no adapter on {some(strays, 3)}. Check that it was made for this base, "
                "and leave routed experts, routers and kv_b_proj out of target_modules"
            )
        if not fault and set(versions) != {wanted or version}:
            fault = "its files have changed since it was loaded; load it again, with load_inplace"
        if fault:
            raise CheckpointError(f"The LoRA adapter {path} is refused: {fault}")
        return version, contents

    def check_tables(self, tables: Mapping[str, Tensor]) -> None:
        """PEFT saves the embedding and the head beside the factors, whether or not they were trained."""
        for name, table in tables.items():
            if self.model.table_differs(name, table):
                raise CheckpointError(
                    f"its {name} differs from the base's, and a fully trained {name} cannot be applied; "
                    "merge the adapter into the base"
                )

    def update(self, schedule: Schedule) -> None:
        """Load what arrivals bring, and give each request of the step its slot."""
        for name in [*schedule.finished_req_ids, *(new.id for new in schedule.new_requests)]:
            self.users.pop(name, None)
            self.refused.pop(name, None)
        for name, adapter in ((new.id, new.adapter) for new in schedule.new_requests):
            try:
                if adapter:
                    if adapter.version not in self.loaded:
                        _, self.loaded[adapter.version] = self.read(adapter.path, adapter.version)
                    self.users[name] = adapter.version
            except CheckpointError as error:
                self.refused[name] = str(error)
        needed = sorted({self.users[item.id] for item in schedule.scheduled if item.id in self.users})
        slots = {version: self.slot(version, needed) for version in needed}
        for item in schedule.scheduled:
            slot = slots[self.users[item.id]] if item.id in self.users else NO_ADAPTER
            self.table.lora_index[self.table.by_id[item.id].req_index] = slot
        self.trim()

    def slot(self, version: int, needed: list[int]) -> int:
        """Copies queue behind the step in flight, so that step still reads what the slot held."""
        self.loaded.move_to_end(version)
        if version not in self.slots:
            spare = [each for each in sorted(self.loaded, key=self.pinned.__contains__) if each not in needed]
            stale = [held for held in self.slots if held not in self.loaded]
            if not (choices := stale + [held for held in spare if held in self.slots]):
                raise ValueError(f"A step has {len(needed)} adapters, and there are {len(self.slots)} slots")
            slot, contents = self.slots.index(choices[0]), self.loaded[version]
            self.slots[slot] = version
            for layer in self.layers:
                if layer in contents:
                    for target, source in zip((layer.a, layer.b), contents[layer], strict=True):
                        target[slot].copy_(source, non_blocking=True)
                else:
                    layer.a[slot].zero_()
        return self.slots.index(version)
