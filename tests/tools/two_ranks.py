"""Collectives between a spawned and a forked process. Nothing here imports torch_npu by name."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist


def main(rank, store):
    assert (torch.npu.device_count(), torch.npu.get_device_name()) == (2, "Ascend910_9391")
    torch.npu.set_device(rank)
    assert torch.npu.mem_get_info()[1] == torch.npu.get_device_properties(0).total_memory == 2**29
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    group = dist.new_group([0, 1], backend="hccl")
    x = torch.full((2,), rank + 1.0, device="npu")
    gathered, exchanged, uneven = x.new_empty(4), x.new_empty(2), x.new_empty(2 + 4 * rank)
    dist.all_gather_single(gathered, x, group)
    dist.all_to_all_single(exchanged, x, group=group)
    dist.all_to_all_single(uneven, gathered, [1 + 2 * rank] * 2, [1, 3], group)
    dist.reduce_scatter_single(x, gathered, group=group)
    assert (gathered.tolist(), exchanged.tolist()) == ([1, 1, 2, 2], [1, 2])
    assert uneven.tolist() == [[1, 1], [1, 2, 2, 1, 2, 2]][rank]
    assert x.tolist() == [2 * rank + 2] * 2

    # Rank 1 starts its broadcast only after it has received, so a blocking one would hang.
    token, sent = x.clone(), x.clone()
    if rank == 0:
        work = dist.broadcast(token, 1, group, async_op=True)
        dist.send(sent, 1, group)
    else:
        dist.recv(sent, 0, group)
        work = dist.broadcast(token, 1, group, async_op=True)
    work.wait()
    assert (token.tolist(), sent.tolist()) == ([4, 4], [2, 2])

    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(x, group=group)
        (dist.recv if rank else dist.send)(x[:1] if rank == 0 else sent[:1], 1 - rank, group)
    graph.replay()
    assert (x.tolist(), sent.tolist()) == ([6, 6], [[2, 2], [6, 2]][rank])

    name = group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    assert dist.distributed_c10d._resolve_process_group(name).rank() == rank
    try:
        dist.all_reduce(torch.ones(1), group=group)
    except RuntimeError as error:
        assert "device type cpu" in str(error)
    else:
        raise AssertionError("hccl took a CPU tensor")

    os.environ["VIRTUAL_NPU_HCCL_SECONDS"] = "1"
    unattended = dist.new_group([0, 1], backend="hccl")
    if rank == 0:
        with pytest.raises(RuntimeError, match="connect timeout"):
            dist.all_reduce(x, group=unattended)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = [
        multiprocessing.get_context(method).Process(target=main, args=(rank, sys.argv[1]), daemon=True)
        for rank, method in enumerate(["spawn", "fork"])
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
    assert [process.exitcode for process in ranks] == [0, 0]
