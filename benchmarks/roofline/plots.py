"""Decoded tokens/s against batch and against context, wherever the cache fits."""

from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.roofline.tables import K, Ranks, name, tokens_a_second, wide
from benchmarks.roofline.usual import QWEN3_32B, QWEN3_235B, QWEN3_NEXT, R1, V32

SHOWN = [V32, wide(V32, 128), R1, wide(R1, 128), QWEN3_235B, QWEN3_32B, QWEN3_NEXT]
BATCHES, CONTEXTS = (1, 2, 4, 8, 16, 32, 64), (4, 8, 16, 32, 64, 128)


def plot(ranks: Ranks, file: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, (by_batch, by_context) = plt.subplots(1, 2, figsize=(10, 4.4), sharey=True, layout="constrained")
    for deployment in SHOWN:
        rank, tp = ranks(replace(deployment, requests=BATCHES[-1])), deployment.layout.tp
        batches = [batch for batch in BATCHES if batch <= rank.holds(4 * K)]
        speeds = [tokens_a_second(rank, batch, 4 * K) / tp for batch in batches]
        by_batch.plot(batches, speeds, ".-", label=name(deployment))
        contexts = [size for size in CONTEXTS if size * K <= rank.options.max_length and rank.holds(size * K)]
        by_context.plot(contexts, [tokens_a_second(rank, 1, size * K) / tp for size in contexts], ".-")
    by_batch.set(xlabel="requests a replica, each of 4K tokens", ylabel="decoded tokens/s a device")
    by_context.set(xlabel="context in K tokens, one request a replica")
    for axes, ticks in ((by_batch, BATCHES), (by_context, CONTEXTS)):
        axes.set(xscale="log", yscale="log", xticks=ticks)
        axes.xaxis.set_minor_locator(plt.NullLocator())
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.suptitle("Modelled by a roofline, not measured")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(file, metadata={"Date": None})
