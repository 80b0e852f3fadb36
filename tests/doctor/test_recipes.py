"""The launches of docs/recipes.md, on folders that hold only a config.json."""

import json
import re
import shlex

import pytest

from tests.doctor.reading import failures
from tests.support.paths import ROOT, SHARED

PAGE = (ROOT / "docs/recipes.md").read_text().replace("\\\n", "")
LAUNCHES = [shlex.split(line) for line in re.findall(r"^vllm serve (.*)", PAGE, re.MULTILINE)]


@pytest.mark.full
@pytest.mark.shared
@pytest.mark.parametrize("words", LAUNCHES, ids=lambda words: words[0])
def test_a_recipe_passes_doctor(plan, tmp_path, monkeypatch, words):
    for source in (SHARED / "data/configs").glob("*/config.json"):
        config = json.loads(source.read_text())
        for ending, dropped in (("", {"auto_map"}), ("-W8A8", {"auto_map", "quantization_config"})):
            folder = tmp_path / (source.parent.name + ending)
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - dropped}))
    monkeypatch.chdir(tmp_path)
    assert not failures(plan(*words))
