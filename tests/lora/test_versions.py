"""An adapter is known by its contents, whatever happens to its name and folder."""

import shutil

import pytest

from tests.support.adapters import adapter, assert_adapted
from tests.support.engine import random_tokens
from tests.support.miniatures import miniature
from tests.support.serving.core import Core, offloading

PROMPT = random_tokens(140, 0)


@pytest.fixture
def base():
    return miniature("llama")


@pytest.fixture
def core(base):
    with Core(base, "--enable-lora", "--max-loras", "1", *offloading()) as running:
        yield running


@pytest.fixture
def publish(core, base, tmp_path):
    """Writes an adapter into the one folder and, unless told not to, loads it as the server's route does."""
    from vllm.lora.request import LoRARequest

    def write(kind, number=1, *, load=True):
        shutil.copytree(adapter(base, kind), tmp_path, dirs_exist_ok=True)
        if load:
            core.engine.add_lora(LoRARequest("tuned", number, str(tmp_path), load_inplace=True))
        return LoRARequest("tuned", number, str(tmp_path))

    return write


def check(base, **answers):
    assert_adapted(base, {adapter(base, kind): [a.sample for a in own] for kind, own in answers.items()})


def test_running_and_queued_requests_keep_their_version_through_a_swap_and_a_roll_back(core, base, publish):
    running = core.add(PROMPT[:9], 24, publish("all"))
    for _ in range(3):
        core.step()
    queued = core.add(PROMPT, 16, publish("all", load=False))
    swapped = core.add(PROMPT, 16, publish("odd"))
    core.drain()
    assert not any(swapped.id in step and len(step) > 1 for step in core.steps), "two versions in one slot"
    steps = len(core.steps)
    (back,) = core.generate([PROMPT], adapter=publish("all"))
    assert core.steps[steps] == {back.id: len(PROMPT) - 128}, "the same contents hit their own prefix"
    check(base, all=[queued, back], odd=[swapped])
    check(base, all=[running])


def test_new_contents_after_an_unload_hit_neither_cache(core, base, publish):
    core.generate([PROMPT], adapter=publish("all"))
    assert core.engine.remove_lora(1) and core.engine.list_loras() == set()
    check(base, odd=core.generate([PROMPT], adapter=publish("odd", 2)))
    assert core.engine.reset_prefix_cache()
    check(base, ends=core.generate([PROMPT], adapter=publish("ends", 3)))
    assert core.host_hits == 0 and core.engine.list_loras() == {3}


def test_a_folder_that_changes_without_a_load_never_changes_the_answers(core, base, publish):
    from vllm.lora.request import LoRARequest

    tuned = publish("all")
    publish("odd", load=False)
    check(base, all=core.generate([PROMPT[:9]], adapter=tuned))
    core.generate([[5]], 1, adapter=LoRARequest("other", 2, str(adapter(base, "ends"))))  # evicts it
    core.generate([[5]], 1)
    assert core.generate([PROMPT], adapter=tuned)[0].ending == "error"
    publish("all", load=False)
    check(base, all=core.generate([PROMPT], adapter=tuned))
    assert core.host_hits == 0, "what the refused request computed on the base reached host memory"
