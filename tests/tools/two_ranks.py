"""Collectives between a spawned and a forked process. Nothing here imports torch_npu by name."""

import multiprocessing
import sys

import torch
import torch.distributed as dist


def main(rank, store):
    assert (torch.npu.device_count(), torch.npu.get_device_name()) == (2, "Ascend910_9391")
    torch.npu.set_device(rank)
    assert torch.npu.mem_get_info()[1] == 2**29
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    x = torch.full((2,), rank + 1.0, device="npu")
    gathered, exchanged = x.new_empty(4), x.new_empty(2)
    dist.all_gather_single(gathered, x)
    dist.all_to_all_single(exchanged, x)
    dist.reduce_scatter_single(x, gathered)
    assert (gathered.tolist(), exchanged.tolist()) == ([1, 1, 2, 2], [1, 2])
    assert x.tolist() == [2 * rank + 2] * 2

    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(x)
    graph.replay()
    assert x.tolist() == [6, 6]
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = [
        multiprocessing.get_context(method).Process(target=main, args=(rank, sys.argv[1]), daemon=True)
        for rank, method in enumerate(["spawn", "fork"])
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
    assert [process.exitcode for process in ranks] == [0, 0]
