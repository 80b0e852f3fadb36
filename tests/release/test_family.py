"""examples/family, a family in a package of its own, from its wheel."""

from zipfile import ZipFile

import pytest
from transformers import AutoConfig

from ascend_zoo import registry
from ascend_zoo.checkpoint import BuildContext, detect_format
from ascend_zoo.parallel import Mesh
from ascend_zoo.runtime.device import Device
from ascend_zoo.runtime.loading import Loader
from tests.release.smollm3 import SETTINGS
from tests.support.engine import POSITIONS, Engine, random_tokens, scored
from tests.support.miniatures import miniature
from tests.support.serving.server import assert_parity


@pytest.fixture
def site(source, build, tmp_path, monkeypatch):
    from vllm import ModelRegistry

    ZipFile(build(source / "examples/family")).extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ModelRegistry, "models", dict(ModelRegistry.models))
    return tmp_path


def test_it_is_found_and_matches_transformers(site):
    registry.register()
    for form in ("bf16", "w8a8"):
        config = AutoConfig.from_pretrained(folder := miniature("llama", form, **SETTINGS))
        model = registry.model_class(config.architectures)(config)
        assert type(model).__module__ == "zoo_smollm3"
        loader = Loader(
            [model], BuildContext(detect_format(folder, None, "int8"), config.dtype, POSITIONS, Mesh())
        )
        loader.load(folder, Device().torch)
        jobs = Engine(model).generate([random_tokens(length, length) for length in (20, 130)], 8, scored())
        assert_parity(folder, all=[job.sample for job in jobs])


def test_an_entry_that_is_no_family_is_named(site):
    points = next(site.glob("*.dist-info/entry_points.txt"))
    points.write_text(points.read_text().replace(":SmolLM3ForCausalLM", ":UnrotatedAttention"))
    with pytest.raises(TypeError, match=r"zoo_smollm3:UnrotatedAttention, named in ascend_zoo\.families"):
        registry.register()
