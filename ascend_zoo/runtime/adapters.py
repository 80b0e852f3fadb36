"""Which LoRA adapters are in host memory, and which of those are on the device, at what `lora_index`."""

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

Contents = dict[LowRank, list[Tensor]]  # an adapter's A and B matrices, for each layer that it changes


class Adapters:
    """All `peers` make the same calls in the same order, so they hold the same adapters.

    An adapter is identified by its version, a hash of its contents, since a name or folder can be reused.
    """

    def __init__(self, model: Model, requests: Requests, peers: Group) -> None:
        assert model.lora
        self.model, self.limits, self.requests, self.peers = model, model.lora, requests, peers
        self.layers, device = list(model.find(LowRank).values()), requests.device.torch
        max_tokens, max_loras = requests.options.max_tokens, self.limits.max_loras
        self.lora_indices = torch.arange(max_loras, device=device)[:, None]
        # True where a token does not use an adapter. Every LoRA layer reads this one mask.
        self.lora_mask = torch.ones(max_tokens, max_loras, 1, dtype=torch.bool, device=device)
        for layer in self.layers:
            layer.register_runtime_tensors(lora_mask=self.lora_mask)
        self.pinned: set[int] = set()
        self.loaded: OrderedDict[int, Contents] = OrderedDict()  # the least recently used first
        self.on_device: list[int | None] = [None] * max_loras  # the version at each lora_index
        self.users: dict[str, int] = {}  # by request id: the version that it runs with, or waits to run with
        self.refused: dict[str, str] = {}  # why, by request id. These run on the base model until they fail

    def select(self, lora_index: Tensor) -> None:
        """On the device: tell the layers each token's adapter. `lora_index` is [T]."""
        self.lora_mask[: len(lora_index)].copy_(lora_index[:, None, None] != self.lora_indices)

    def add(self, path: str, waiting: Mapping[str, int] | None = None) -> int:
        """Read a folder into host memory, and return its version. If it is refused, nothing changes.

        `waiting` maps unfinished requests to older versions, which stay in memory as their files may be gone.
        """
        version, self.loaded[version] = self.read(path)
        self.users |= waiting or {}
        self.loaded.move_to_end(version)
        self.trim()
        return version

    def remove(self, version: int) -> None:
        """A version that requests still use stays in memory until they end."""
        self.pinned.discard(version)
        if version not in self.users.values():
            self.loaded.pop(version, None)

    def pin(self, version: int) -> bool:
        """Keep a version in host memory, and evict it from the device only when nothing else can go."""
        if known := version in self.loaded:
            self.pinned.add(version)
        return known

    def trim(self) -> None:
        """Evict down to --max-cpu-loras, but keep all pinned and used versions, and the latest other one."""
        needed = self.pinned | set(self.users.values())
        idle = [version for version in self.loaded if version not in needed]
        for version in idle[: -max(self.limits.max_cpu_loras - len(needed), 1)]:
            del self.loaded[version]

    def read(self, path: str, wanted: int | None = None) -> tuple[int, Contents]:
        """Returns an adapter's version and contents. All peers succeed, or all raise the same error."""
        contents, fault, modules, version = {}, None, set[str](), 0
        try:
            file = read_adapter(path, self.limits.rank)
            factors = for_base(file.factors, self.model.format)
            modules, version = set(file.factors), file.version
            self.check_tables(file.tables)
            for layer in self.layers:
                if pair := layer.arrange(factors):
                    staged = (self.requests.device.host_buffer(*x.shape, dtype=layer.a.dtype) for x in pair)
                    contents[layer] = list(map(Tensor.copy_, staged, pair))
        except Exception as error:  # a malformed adapter must not stop the engine
            fault = str(error) if isinstance(error, CheckpointError) else f"it cannot be read ({error!r})"
        adapted = {part.weights.name for layer in contents for part in layer.parts}
        faults, versions, names = zip(*self.peers.gather_objects((fault, version, adapted)), strict=True)
        fault = next(filter(None, faults), None)
        if not fault and (unknown := sorted(modules.difference(*names))):
            fault = (
                f"this model takes no adapter on {some(unknown, 3)}. Check that it was made for this base, "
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
        """Load the adapters of new requests, and give each scheduled request its `lora_index`."""
        for req_id in [*schedule.finished_req_ids, *(new.id for new in schedule.new_requests)]:
            self.users.pop(req_id, None)
            self.refused.pop(req_id, None)
        for new in schedule.new_requests:
            try:
                if adapter := new.adapter:
                    if adapter.version not in self.loaded:
                        _, self.loaded[adapter.version] = self.read(adapter.path, adapter.version)
                    self.users[new.id] = adapter.version
            except CheckpointError as error:
                self.refused[new.id] = str(error)
        needed = sorted({self.users[item.id] for item in schedule.scheduled if item.id in self.users})
        indices = {version: self.activate(version, needed) for version in needed}
        for item in schedule.scheduled:
            lora_index = indices[self.users[item.id]] if item.id in self.users else NO_ADAPTER
            self.requests.lora_index[self.requests.by_id[item.id].req_index] = lora_index
        self.trim()

    def activate(self, version: int, needed: list[int]) -> int:
        """Put a version on the device, and return its `lora_index`. Copies queue behind the running step."""
        self.loaded.move_to_end(version)
        if version not in self.on_device:
            spare = [each for each in sorted(self.loaded, key=self.pinned.__contains__) if each not in needed]
            stale = [held for held in self.on_device if held not in self.loaded]  # None is an empty entry
            if not (choices := stale + [held for held in spare if held in self.on_device]):
                count = len(self.on_device)
                raise ValueError(f"A step has {len(needed)} adapters, and there are {count} slots")
            lora_index, contents = self.on_device.index(choices[0]), self.loaded[version]
            self.on_device[lora_index] = version
            for layer in self.layers:
                if layer in contents:
                    for target, source in zip((layer.a, layer.b), contents[layer], strict=True):
                        target[lora_index].copy_(source, non_blocking=True)
                else:
                    layer.a[lora_index].zero_()
        return self.on_device.index(version)
