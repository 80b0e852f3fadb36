"""vLLM's schedulers, plus one thing: they fail a request whose LoRA adapter the workers refuse.

An offline adapter arrives only with its request, vLLM shows it to no front-end hook, and an error in a
step would end the engine. So the workers report a refusal beside the step's result.
"""

from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from ascend_zoo.plugin import translate


class Scheduler(scheduler.Scheduler):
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
        for request in failed:
            error = RequestError(code="validation_error", message=result.refused[request.request_id])
            ending = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR, error=error)
            ending.stop_reason = error.message  # offline, vLLM drops `error`
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(ending)
        return outputs


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
