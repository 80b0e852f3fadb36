"""vLLM's schedulers, with two small additions. scheduler_choice.py picks the class."""

from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from ascend_zoo.plugin import translate

PATIENCE = 4  # the steps in a row that a decoding request may sit out


class Scheduler(scheduler.Scheduler):
    """Fails a request whose LoRA adapter the workers refuse.

    An offline adapter arrives only with its request, vLLM shows it to no front-end hook, and an error in a
    step would end the engine. So the workers report a refusal beside the step's result.
    """

    def update_from_output(self, step: Any, result: Any) -> dict[int, EngineCoreOutputs]:
        if not isinstance(result, translate.RefusingOutput):
            return super().update_from_output(step, result)
        # Their blocks hold the base's keys under the adapter's name, which must never be a prefix hit.
        tables = [
            table for work in translate.works(step) if work.id in result.refused for table in work.new_blocks
        ]
        self.kv_cache_manager.evict_blocks({block for table in tables for block in table})
        failed = self.finish_requests(list(result.refused), RequestStatus.FINISHED_ERROR)
        outputs = super().update_from_output(step, result)
        if failed and self.connector:  # nor a hit in host memory, which can only be cleared as a whole
            self.reset_connector_cache()
        for request in failed:
            error = RequestError(code="validation_error", message=result.refused[request.request_id])
            ending = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR, error=error)
            ending.stop_reason = error.message  # offline, vLLM drops `error`
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(ending)
        return outputs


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
