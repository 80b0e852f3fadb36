"""vLLM's schedulers, with small additions. config.py picks the class."""

from typing import Any

from vllm.v1.core.sched import async_scheduler

from ascend_zoo.plugin.isolation import Scheduler

PATIENCE = 4  # the steps in a row that a decoding request may sit out


class PrefillFirst(Scheduler):
    """Decodes sit out while a prompt can advance. After PATIENCE such steps comes one of vLLM's own."""

    steps_held = 0
    blocked = False  # the last try ran no prompt, for want of blocks, say. Trying again would waste steps

    def schedule(self, throttle_prefills: bool = False) -> Any:
        running, waiting = self.get_request_counts()
        decodes = [request for request in self.running if not request.is_prefill_chunk]
        has_prompt = len(decodes) < running or (waiting and running < self.max_num_running_reqs)
        hold = bool(decodes and has_prompt and self.steps_held < PATIENCE)
        hold = hold and not (self.blocked or throttle_prefills)
        for request in decodes if hold else ():
            # vLLM counts this step as current_step + 1.
            request.next_decode_eligible_step = max(request.next_decode_eligible_step, self.current_step + 2)
        step = super().schedule(throttle_prefills)
        self.steps_held = self.steps_held + 1 if hold else 0
        if hold:
            self.blocked = not step.total_num_scheduled_tokens
        elif step.scheduled_new_reqs or not has_prompt:
            self.blocked = False
        return step


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass


class AsyncPrefillFirst(PrefillFirst, AsyncScheduler):
    pass
