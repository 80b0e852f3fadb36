"""For --worker-cls: the last data-parallel replica takes longer to load than HCCL waits."""

import time
from unittest.mock import patch

import ascend_zoo
from ascend_zoo.plugin.worker.models import Models
from ascend_zoo.plugin.worker.worker import Worker

HCCL_SECONDS = 12
FLAGS = ("--worker-cls", f"{__name__}.LateWorker")
ENV = {"VIRTUAL_NPU_HCCL_SECONDS": str(HCCL_SECONDS)}


class LateWorker(Worker):
    def load_model(self, **options):
        parallel, load = self.parallel_config, Models.load

        def slowly(*arguments):
            if parallel.data_parallel_rank == parallel.data_parallel_size - 1:
                print(f"Loading late, with the package in {ascend_zoo.__path__[0]}", flush=True)
                time.sleep(HCCL_SECONDS + 3)
            load(*arguments)

        with patch.object(Models, "load", slowly):
            super().load_model(**options)
