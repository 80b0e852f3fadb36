"""What the package takes from vLLM, read from the package's own source."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

from tools.vllm_upstream import ROOT
from tools.vllm_upstream.source import FUNCTIONS, Source, defined_names

DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(\.\w+)*")  # as in tables of settings, and in getattr
Lines = defaultdict[str, list[str]]


class Uses:
    """Values from vLLM often arrive untyped, so their members are matched by name. That errs on listing."""

    def __init__(self, source: Source, package: Path = ROOT / "ascend_zoo") -> None:
        """`source` only tells an imported module from an imported symbol."""
        self.source = source
        self.symbols: Lines = defaultdict(list)  # dotted names, imported or read from an imported module
        self.attributes: Lines = defaultdict(list)
        self.strings: Lines = defaultdict(list)  # and the keywords of calls
        self.definitions: Lines = defaultdict(list)  # methods of our subclasses, and of compat.py's mixins
        self.bases: set[str] = set()  # the symbols that we subclass
        self.positional: Counter[str] = Counter()  # the most arguments that a call of this name passes
        for path in [package / "registry.py", *sorted((package / "plugin").rglob("*.py"))]:
            self.read(ast.parse(path.read_bytes()), path.relative_to(package.parent).as_posix())

    def lines(self, name: str) -> list[str]:
        """Where a symbol or `Class.member` is used."""
        if name.startswith("vllm."):
            return list(dict.fromkeys(self.symbols.get(name, ())))
        member, tables = name.rpartition(".")[2], (self.definitions, self.attributes, self.strings)
        return list(dict.fromkeys(line for table in tables for line in table.get(member, ())))

    def imports(self, tree: ast.Module) -> dict[str, tuple[str, int]]:
        """For each name that a file imports from vLLM: its dotted name, and the line."""
        found = {}
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                dotted = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if dotted.partition(".")[0] == "vllm":
                    found[alias.asname or alias.name] = dotted, alias.lineno
        return found

    def symbol(self, node: ast.AST, imported: dict[str, tuple[str, int]]) -> str | None:
        """The symbol that an expression names, such as `VllmConfig` or `envs.VLLM_USE_MODELSCOPE`."""
        owner = node.value if isinstance(node, ast.Attribute) else node
        if (
            name := ast.unparse(owner) if isinstance(owner, ast.Name | ast.Attribute) else ""
        ) not in imported:
            return None
        dotted, _ = imported[name]
        if isinstance(node, ast.Attribute):
            return f"{dotted}.{node.attr}" if self.source.path(dotted) else None
        return None if self.source.path(dotted) else dotted

    def read(self, tree: ast.Module, file: str) -> None:
        imported = self.imports(tree)
        for dotted, line in imported.values():
            if not self.source.path(dotted):
                self.symbols[dotted].append(f"{file}:{line}")
        for node in ast.walk(tree):
            where = f"{file}:{getattr(node, 'lineno', 0)}"
            if symbol := self.symbol(node, imported):
                self.symbols[symbol].append(where)
            elif isinstance(node, ast.Attribute):
                self.attributes[node.attr].append(where)
            elif isinstance(node, ast.keyword) and node.arg:
                self.strings[node.arg].append(where)
            elif isinstance(node, ast.Constant) and DOTTED_NAME.fullmatch(str(node.value)):
                for word in node.value.split(".") if isinstance(node.value, str) else ():
                    self.strings[word].append(where)
            elif isinstance(node, ast.Call):
                name = ast.unparse(node.func).rpartition(".")[2]
                self.positional[name] = max(self.positional[name], count_arguments(node))
            elif isinstance(node, ast.ClassDef) and (node.bases or file.endswith("compat.py")):
                self.bases.update(filter(None, (self.symbol(base, imported) for base in node.bases)))
                for member in node.body:
                    table = self.definitions if isinstance(member, FUNCTIONS) else self.strings
                    for name in defined_names(member):
                        table[name].append(f"{file}:{member.lineno}")


def count_arguments(call: ast.Call) -> int:
    """A starred argument may fill any parameter."""
    return 99 if any(isinstance(argument, ast.Starred) for argument in call.args) else len(call.args)
