"""The order of events around host buffers. The virtual NPU cannot check it, since its copies are instant."""

import numpy as np
import pytest

from ascend_zoo.runtime.device import Device
from tests.support.engine import Engine, load, random_tokens, scored
from tests.support.families import NARROW
from tests.support.miniatures import miniature


class Late(Device):
    """A download holds rubbish until a later event is waited for. Each upload's buffer is watched."""

    def __init__(self):
        super().__init__()
        self.queued, self.unsent, self.sent = [], [], []
        self.launched, self.waits = 0, []  # for each wait: its step, and the steps launched by then

    def host_buffer(self, *shape, dtype):
        self.unsent.append(super().host_buffer(*shape, dtype=dtype))
        return self.unsent[-1]

    def download(self, tensor):
        values = tensor.numpy().copy()
        self.queued.append((np.full_like(values, -7), values))
        return self.queued[-1][0]

    def record_event(self):
        self.sent += [(buffer, buffer.numpy().tobytes()) for buffer in self.unsent]
        self.unsent, self.launched = [], self.launched + 1
        earlier, step = list(self.queued), self.launched

        def wait():
            self.waits.append((step, self.launched))
            for buffer, values in earlier:
                buffer[...] = values

        return wait


@pytest.mark.parametrize(
    ("name", "sizes", "drafts", "overlapped"),
    [("llama", {}, 0, True), ("deepseek_v3_2", NARROW, 3, True), ("qwen3_next", {}, 3, False)],
)
def test_results_are_read_after_their_wait_and_no_sent_buffer_is_rewritten(name, sizes, drafts, overlapped):
    """Dense attention with drafts is the one case that needs a step's result before the next launch."""
    model, proposer = load(miniature(name, **sizes), mtp=bool(drafts))
    late, sampling = Late(), scored(temperature=1.0, seed=0, presence_penalty=0.5)
    prompts = [random_tokens(length, length) for length in (3, 125)]
    prompt, delayed = (
        Engine(model, proposer, device=device, drafts=drafts).generate(prompts, 6, sampling)
        for device in (Device(), late)
    )
    assert [job.sample for job in delayed] == [job.sample for job in prompt]
    assert len(late.sent) > late.launched
    assert all(buffer.numpy().tobytes() == values for buffer, values in late.sent)
    assert [step for step, _ in late.waits] == list(range(1, late.launched + 1))
    assert all(launched > step for step, launched in late.waits[:-1]) == overlapped
