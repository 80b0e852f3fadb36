"""docs/public-surface.md lists exactly what the code offers."""

import argparse
import ast
import re

from ascend_zoo import layers
from ascend_zoo.cli import doctor, gate, miniature, quantize
from ascend_zoo.plugin.config.settings import Settings
from ascend_zoo.plugin.kv.offload_config import Offloading
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/public-surface.md").read_text()


def names(text):
    return set(re.findall(r"`([\w-]+)`", text))


def row(start):
    return names(re.search(rf"^\| \[`?{start}.*", PAGE, re.M)[0])


def test_commands_and_their_options():
    commands = argparse.ArgumentParser().add_subparsers()
    for module in (doctor, gate, miniature, quantize):
        module.add_command(commands)
    for name, parser in commands.choices.items():
        options = {option for action in parser._actions for option in action.option_strings}
        assert row(f"ascend-zoo {name}") == options - {"-h", "--help"}


def test_configuration_keys():
    assert row("Keys of --additional-config") == set(Settings.model_fields) - {"given_flags", "planning"}
    assert row("Keys of kv_connector_extra_config") == set(Offloading.model_fields)


def test_the_layer_api():
    table = PAGE.partition("| From `ascend_zoo.layers`")[2].partition("\n\n")[0]
    assert names(table) == set(layers.__all__)


def test_the_example_family_imports_only_that():
    tree = ast.parse((ROOT / "examples/family/zoo_smollm3.py").read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith(("ascend_zoo", "vllm"))} == {"ascend_zoo.layers"}


def test_the_guide_quotes_the_family_as_it_is():
    source = (ROOT / "ascend_zoo/models/glm5/model.py").read_text()
    assert f"```python\n{source}```" in (ROOT / "docs/adding-a-family.md").read_text()
