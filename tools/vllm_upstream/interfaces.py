"""Describes, in one line each, the parts of a vLLM that the package uses or is called through."""

import ast
from collections import deque

from tools.vllm_upstream.source import FUNCTIONS, Definition, Source
from tools.vllm_upstream.uses import Uses

PLATFORM = "vllm.platforms.interface.Platform"
WORKER = "vllm.v1.worker.worker_base.WorkerBase"
GPU_WORKER = "vllm.v1.worker.gpu_worker.Worker"  # it shows the signatures of calls that WorkerBase lacks
RPC = r"""collective_rpc\w*\(\s*(?:#.*\s*)*(?:method=)?["'](\w+)"""
# These reach us behind an abstract annotation, so no chain of annotations leads to them.
UNANNOUNCED = (
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.common.OffloadingConnectorMetadata",
    "vllm.v1.kv_offload.base.GPULoadStoreSpec",
)
# Every field of these is a setting or an order that a worker may have to act on, so all are recorded.
# A new one changes no signature, and would otherwise be accepted and silently ignored.
ORDERS = (
    "vllm.engine.arg_utils.EngineArgs",
    "vllm.config.SpeculativeConfig",
    "vllm.config.KVTransferConfig",
    "vllm.sampling_params.SamplingParams",
    "vllm.v1.core.sched.output.SchedulerOutput",
    "vllm.v1.core.sched.output.NewRequestData",
    "vllm.v1.core.sched.output.CachedRequestData",
)
ABSTRACT, NO_DEFAULT = "abstract ", "no default "
NONE_BY_DEFAULT = " = None"


def plain(annotation: ast.AST) -> str:
    """Putting a type in quotes changes nothing."""
    return ast.unparse(annotation).replace("'", "")


def marks(function: ast.FunctionDef) -> str:
    return " ".join(map(ast.unparse, function.decorator_list))


def signature(function: ast.FunctionDef) -> str:
    """As `(rank: int, timeout: float=...) -> None`. Defaults and `self` are left out."""
    arguments = ast.parse(f"def f({ast.unparse(function.args)}): ...").body[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    arguments.defaults = [ast.Constant(...) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(...) for default in arguments.kw_defaults]
    returns = f" -> {plain(function.returns)}" if function.returns else ""
    return f"({plain(arguments)}){returns}"


def is_none_by_default(field: ast.AnnAssign) -> bool:
    """Our code takes None to mean that the user did not give a setting."""
    default = field.value
    if isinstance(default, ast.Call) and ast.unparse(default.func).lower().endswith("field"):
        named = (keyword.value for keyword in default.keywords if keyword.arg == "default")
        default = next(named, next(iter(default.args), None))
    return isinstance(default, ast.Constant) and default.value is None


def describe(node: ast.AST) -> str:
    if isinstance(node, ast.ClassDef):
        return "class"
    if isinstance(node, ast.AnnAssign):
        return f"field: {plain(node.annotation)}" + NONE_BY_DEFAULT * is_none_by_default(node)
    if not isinstance(node, FUNCTIONS):
        return "field"
    if "property" in marks(node):
        return f"field: {plain(node.returns)}" if node.returns else "field"
    if "abstractmethod" in marks(node):
        return ABSTRACT + signature(node)
    refuses = isinstance(node.body[-1], ast.Raise) and "NotImplemented" in ast.unparse(node.body[-1])
    return NO_DEFAULT * refuses + signature(node)


def has_default(field: ast.AnnAssign) -> bool:
    if isinstance(field.value, ast.Call) and ast.unparse(field.value.func).lower().endswith("field"):
        named = any(keyword.arg in ("default", "default_factory", "init") for keyword in field.value.keywords)
        return named or any(ast.unparse(first) != "..." for first in field.value.args[:1])  # pydantic's way
    return field.value is not None


def constructor(members: dict[str, Definition]) -> str:
    """Of a class with `__init__`, or else of a dataclass or the like."""
    if "__init__" in members:
        return signature(members["__init__"].node)
    fields = [
        name + "=..." * has_default(node)
        for name, (_, node) in members.items()
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    ]
    return f"({', '.join(fields)})"


class Interfaces:
    """It starts from the imported symbols, and follows the annotations of the members that we name."""

    def __init__(self, source: Source) -> None:
        self.source, self.uses = source, Uses(source)
        self.described: dict[str, str] = {}
        self.bases = {found.node for name in self.uses.bases if (found := source.find(name))}
        self.hooked = {found.node for name in (PLATFORM, WORKER) if (found := source.find(name))}
        self.classes: deque[Definition] = deque(filter(None, map(source.find, UNANNOUNCED)))
        for name in self.uses.symbols:
            self.add_symbol(name)
        seen = set()
        while self.classes:
            if (owner := self.classes.popleft()).node not in seen:
                seen.add(owner.node)
                self.add_members(owner)
        self.reached = {node.name for node in seen}
        self.rpcs = list(source.search(RPC))
        self.add_rpcs()
        self.add_orders()

    def add_symbol(self, name: str) -> None:
        if not (found := self.source.find(name)):
            return
        self.add(name, found)
        if isinstance(found.node, ast.ClassDef):
            self.classes.append(found)
            members = self.source.members(found)
            inherited = found.node in self.bases and ("__init__" in members or found.node.decorator_list)
            if inherited or found.node.name in self.uses.positional:
                self.described[name] = "class " + constructor(members)

    def add_members(self, owner: Definition) -> None:
        for member, found in self.source.members(owner).items():
            name = f"{owner.node.name}.{member}"
            if member.startswith("__"):
                continue
            is_method = isinstance(found.node, FUNCTIONS)
            is_hook = is_method and owner.node in self.hooked and not member.startswith("_")
            is_duty = is_method and owner.node in self.bases and "abstractmethod" in marks(found.node)
            if self.uses.lines(name):
                self.add(name, found, called_by_vllm=owner.node in self.bases)
            elif is_hook or is_duty:
                self.described[name] = describe(found.node)

    def add(self, name: str, found: Definition, called_by_vllm: bool = False) -> None:
        node = found.node
        self.described.setdefault(name, describe(node))
        if isinstance(node, FUNCTIONS):
            types = [
                node.returns,
                node.args if called_by_vllm and node.name in self.uses.definitions else None,
            ]
        elif isinstance(node, ast.Assign):
            types = [node.value.func if isinstance(node.value, ast.Call) else None]
        else:
            types = [getattr(node, "annotation", None)]
        for expression in types:
            self.classes += self.source.classes(found.module, expression)

    def add_rpcs(self) -> None:
        example = self.source.find(GPU_WORKER)
        examples = self.source.members(example) if example else {}
        for _, method in self.rpcs:
            text = signature(examples[method].node) if method in examples else "(*unknown)"
            self.described.setdefault(f"WorkerBase.{method}", NO_DEFAULT + text)

    def add_orders(self) -> None:
        for owner in filter(None, map(self.source.find, ORDERS)):
            for member, (_, node) in self.source.members(owner).items():
                if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                    self.described.setdefault(f"{owner.node.name}.{member}", "field")

    def has_moved(self, name: str) -> bool:
        """Whether a member's class is no longer handed to us, while another class has such a member."""
        owner, _, member = name.partition(".")
        elsewhere = any(other.endswith(f".{member}") for other in self.described)
        return owner != "vllm" and owner not in self.reached and elsewhere

    @property
    def files(self) -> set[str]:
        """Those that were read on the way, and those that call workers."""
        paths = [*self.source.trees, *(path for path, _ in self.rpcs)]
        return {path.relative_to(self.source.root).as_posix() for path in paths}
