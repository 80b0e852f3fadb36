"""Python runs this at start-up. It does nothing more until something imports torch_npu."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class Finder:
    @staticmethod
    def find_spec(name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == "torch_npu._C":
            from virtual_npu import driver

            driver.make_way_for_torch_npu()
        if name != "torch_npu":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            from virtual_npu import graphs, hccl, operators

            operators.install()
            graphs.install()
            hccl.install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder)
