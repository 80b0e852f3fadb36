"""Reads definitions from vLLM's source without importing it, so a checkout needs no build."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tools.vllm_upstream import ToolError

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Definition(NamedTuple):
    module: str
    node: Any  # a module, a class, a function or an assignment


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            fallbacks = [each for handler in getattr(node, "handlers", ()) for each in handler.body]
            yield from statements([*node.body, *node.orelse, *fallbacks])
        else:
            yield node


def targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign) else []


def defined_names(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.ClassDef, *FUNCTIONS)):
        return [node.name]
    return [target.id for target in targets(node) if isinstance(target, ast.Name)]


def instance_fields(method: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(method):
        for target in targets(node):
            if isinstance(target, ast.Attribute) and getattr(target.value, "id", "") == "self":
                yield target.attr, node


class Source:
    def __init__(self, root: Path) -> None:
        """`root` holds the folder vllm."""
        if not (root / "vllm" / "__init__.py").is_file():
            raise ToolError(f"{root} has no vllm/__init__.py; give a checkout of vLLM, or a version")
        self.root = root
        self.trees: dict[Path, ast.Module] = {}

    def path(self, module: str) -> Path | None:
        base = self.root.joinpath(*module.split("."))
        return next((path for path in (base / "__init__.py", Path(f"{base}.py")) if path.is_file()), None)

    def tree(self, path: Path) -> ast.Module:
        if path not in self.trees:
            try:
                self.trees[path] = ast.parse(path.read_bytes(), str(path))
            except SyntaxError as error:
                raise ToolError(f"{path} does not parse: {error}") from None
        return self.trees[path]

    def find(self, dotted: str, seen: tuple[str, ...] = ()) -> Definition | None:
        """Follows imports to where the name is defined. Names from outside vLLM are not found."""
        if dotted in seen or dotted.partition(".")[0] != "vllm":
            return None
        if path := self.path(dotted):
            return Definition(dotted, self.tree(path))
        module, _, name = dotted.rpartition(".")
        if not (path := self.path(module)):
            return None
        origins = []
        for node in statements(self.tree(path).body):
            if name in defined_names(node):
                return Definition(module, node)
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                origin = self.origin(path, node)
                if (alias.asname or alias.name) == name:
                    # A checkout lacks the modules that a build writes, and falls back on a later line.
                    if found := self.find(f"{origin}.{alias.name}", (*seen, dotted)):
                        return found
                elif alias.name == "*":
                    origins.append(origin)
        return next(
            filter(None, (self.find(f"{origin}.{name}", (*seen, dotted)) for origin in origins)), None
        )

    def origin(self, path: Path, node: Any) -> str:
        package = path.parents[node.level - 1].relative_to(self.root).parts if node.level else ()
        return ".".join(filter(None, [*package, node.module]))

    def classes(self, module: str, expression: ast.AST | None) -> Iterator[Definition]:
        """vLLM's classes that an expression names, in quotes too. `type[X]` holds no X, so it is left out."""
        text = re.sub(r"\btype\[.*?]", "", ast.unparse(expression)) if expression else ""
        for name in dict.fromkeys(re.findall(r"\w+", text)):
            if (found := self.find(f"{module}.{name}")) and isinstance(found.node, ast.ClassDef):
                yield found

    def members(self, owner: Definition) -> dict[str, Definition]:
        """A class's methods and fields, inherited ones first."""
        found: dict[str, Definition] = {}
        for base in reversed(owner.node.bases):
            for parent in self.classes(owner.module, base):
                found |= self.members(parent) if parent.node is not owner.node else {}
        for node in statements(owner.node.body):
            is_setter = any(".setter" in ast.unparse(mark) for mark in getattr(node, "decorator_list", ()))
            for name in () if is_setter else defined_names(node):
                found[name] = Definition(owner.module, node)
                for field, assignment in instance_fields(node) if name.endswith("init__") else ():
                    found.setdefault(field, Definition(owner.module, assignment))
        return found

    def search(self, pattern: str) -> Iterator[tuple[Path, str]]:
        """Each match of the pattern's one group, in all of vLLM."""
        compiled = re.compile(pattern.encode())
        for path in sorted((self.root / "vllm").rglob("*.py")):
            for match in compiled.findall(path.read_bytes()):
                yield path, match.decode()
