"""Checks a disaggregated launch: this host's transport, and whether it fits the other side's launch."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from ascend_zoo.cli.doctor import launch
from ascend_zoo.cli.doctor.files import WEIGHTS, holds
from ascend_zoo.cli.doctor.fit import Fit
from ascend_zoo.cli.doctor.host import Machine
from ascend_zoo.cli.doctor.report import Report
from ascend_zoo.parallel import Group
from ascend_zoo.plugin.kv.config import MOONCAKE, Allowed, Disaggregation, connectors, read_keys
from ascend_zoo.plugin.kv.identity import identify, require_same
from ascend_zoo.plugin.kv.mooncake import PACKAGES, TIMEOUTS
from ascend_zoo.runtime.cache.remote import Pool, describe, find_sources

HCCN = Path("/etc/hccn.conf")
NPU_WHEEL = "mooncake-transfer-engine-npu"


class Side(NamedTuple):
    fit: Fit
    is_decoder: bool
    ports: range  # on which a prefiller's replicas listen
    settings: Disaggregation
    protocol: str

    @classmethod
    def of(cls, fit: Fit) -> "Side | None":
        if (transfer := connectors(fit.config).get(MOONCAKE)) is None:
            return None
        settings, first = read_keys(Disaggregation, transfer), transfer.kv_port
        ports = range(first, first + fit.config.parallel_config.data_parallel_size)
        protocol = settings.protocol(on_npu=bool(fit.machine.devices))
        return cls(fit, transfer.kv_role == "kv_consumer", ports, settings, protocol)

    @property
    def has_draft_layers(self) -> bool:
        return any(name.startswith("draft.") for name in self.fit.planner.caches()[-1].paged)

    def identity(self) -> dict[str, str]:
        folder, (_, loader) = Path(self.fit.config.model_config.model), self.fit.unsharded.loaders[0]
        return identify(
            self.fit.config.model_config, loader.open(folder) if holds(folder, *WEIGHTS) else None
        )

    def ranks(self) -> dict[str, dict[str, Pool]]:
        tp = self.fit.layout.tp
        return {
            f"{stage}.{rank}": describe(caches, Group(rank=rank, size=tp))
            for stage, caches in enumerate(self.fit.planner.caches())
            for rank in range(tp)
        }


def examine(fit: Fit, pair: str | None, machine: Machine, report: Report) -> None:
    """`pair` is the other side's command line."""
    side = Side.of(fit)
    if side and not fit.planning.elsewhere:
        check_transport(side, report)
    if pair is None:
        if side:
            report.note("launch", "pair", "Not checked. Give the other side's command line with --pair.")
        return
    words, planning = shlex.split(pair), launch.planning_for(machine)
    report.note("launch", "pair", "What follows is about the launch given with --pair.")
    if found := launch.configured(words[2:] if words[:2] == ["vllm", "serve"] else words, planning, report):
        other = Side.of(Fit(found[1], machine, planning, found[0].additional_config))
        if not (side and other and side.is_decoder != other.is_decoder):
            remedy = (
                f"Give each a {MOONCAKE}, with the kv_role kv_producer on one and kv_consumer on the other."
            )
            report.fail("launch", "pair", "The two are not a prefiller and a decoder.", remedy)
        else:
            check_pair(*sorted((side, other), key=lambda each: each.is_decoder), report=report)


def check_pair(prefiller: Side, decoder: Side, *, report: Report) -> None:
    faults = list(pair_faults(prefiller, decoder))
    for text, remedy in faults:
        report.fail("launch", "pair", text, remedy)
    if not faults:
        sizes = f"from TP {prefiller.fit.layout.tp} to TP {decoder.fit.layout.tp}"
        report.ok("launch", "pair", f"The decoder can read the prefiller's cache, {sizes}.")
    there, here = prefiller.fit.config, decoder.fit.config
    if (length := there.model_config.max_model_len) < here.model_config.max_model_len:
        text = f"The prefiller refuses prompts beyond {length} tokens, which the decoder would take."
        report.warn("launch", "pair", text, "Give both the same --max-model-len.")
    if there.model_config.tokenizer_mode != here.model_config.tokenizer_mode:
        text = "The two may turn a chat into different tokens, and then the decoder computes it again."
        report.warn("launch", "pair", text, "Give both the same --tokenizer-mode.")
    if decoder.has_draft_layers and not prefiller.has_draft_layers:
        text = "The prefiller fills no draft layer's cache, so fewer drafts will be accepted."
        report.warn("launch", "pair", text, "Give it the decoder's --speculative-config, with one token.")


def pair_faults(prefiller: Side, decoder: Side) -> Iterator[tuple[str, str]]:
    try:
        require_same(prefiller.identity(), decoder.identity())
        peers = prefiller.ranks()
        for pools in decoder.ranks().values():
            find_sources(pools, peers, 0)
    except ValueError as error:
        remedy = "Give both the same checkpoint, types, int8 caches and plain_ops."
        yield f"The decoder would refuse the prefiller, as {error}.", remedy
    names = [side.fit.config.model_config.served_model_name for side in (prefiller, decoder)]
    if names[0] != names[1]:
        text = f"The proxy sends one model name to both, but they serve {names[0]} and {names[1]}."
        yield text, "Give both the same --served-model-name."
    if prefiller.protocol != decoder.protocol:
        yield "The two use different transports.", "Give both the same mooncake_protocol."
    allowed = [Allowed.parse(text) for text in decoder.settings.prefillers]
    if closed := [port for port in prefiller.ports if not any(port in each.ports for each in allowed)]:
        yield (
            f"The decoder may not dial the prefiller's port {closed[0]}.",
            "Add it to the decoder's prefillers.",
        )
    if decoder.settings.kv_lease_duration > 3 * prefiller.settings.kv_lease_duration:
        yield (
            "The decoder renews leases too seldom for the prefiller.",
            "Give both the same kv_lease_duration.",
        )


def check_transport(side: Side, report: Report) -> None:
    """Nothing is started, since Mooncake would listen on every interface."""
    install = (
        f"Install ascend-zoo[{PACKAGES[side.protocol]}], and the system's libibverbs (Debian: libibverbs1)."
    )
    if fault := import_fault():
        report.fail("host", "mooncake", f"Mooncake's transfer engine does not load: {fault}", install)
    elif side.protocol == "ascend" and not is_installed(NPU_WHEEL):
        text = f"{NPU_WHEEL} is not installed, and Mooncake's other wheels have no Ascend transport."
        report.warn("host", "mooncake", text, f"{install} A build from source is fine too.")
    else:
        report.ok("host", "mooncake", f"Its transfer engine loads, for the {side.protocol} transport.")
    text = "Each worker opens ports on every interface, without authentication."
    report.warn("host", "mooncake", text, "Fence them, as docs/disaggregation.md shows.")
    check_address(side, report)
    if side.protocol != "ascend":
        return
    if not HCCN.is_file():
        text = f"There is no {HCCN}, where the Ascend transport finds the devices' addresses."
        report.fail("host", "mooncake", text, "Mount the host's own into the container.")
    limits = (
        os.environ.get("MC_TRANSFER_TIMEOUT", TIMEOUTS["ascend"]),
        os.environ.get("ASCEND_TRANSFER_TIMEOUT", 1e4),
    )
    with suppress(ValueError):  # Mooncake ignores what is no number
        if 1000 * float(limits[0]) < 3 * float(limits[1]):
            text = "Mooncake may give up on a read that the Ascend transport still runs, into reused blocks."
            remedy = "Raise MC_TRANSFER_TIMEOUT (s) to three times ASCEND_TRANSFER_TIMEOUT (ms), or more."
            report.fail("host", "mooncake", text, remedy)


def check_address(side: Side, report: Report) -> None:
    own = {each.address.partition("%")[0] for card in psutil.net_if_addrs().values() for each in card}
    remedy = "Set VLLM_HOST_IP to this host's address on the network that the two sides share."
    if not (host := report.environment.get("VLLM_HOST_IP")):
        report.warn("host", "address", "vLLM will guess this host's address, from the default route.", remedy)
    elif host not in own:
        report.fail("host", "address", f"VLLM_HOST_IP {host} is no address of this host.", remedy)
    listening = {each.laddr[1] for each in psutil.net_connections() if each.laddr and each.status == "LISTEN"}
    if not side.is_decoder and (taken := listening.intersection(side.ports)):
        report.fail("host", "address", f"Port {min(taken)} is in use.", "Choose another kv_port.")


def import_fault() -> str:
    """In a child process, since a library that does not match can abort."""
    command = [sys.executable, "-c", "import mooncake.engine"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}" if done.returncode else ""


def is_installed(wheel: str) -> bool:
    return any(metadata.distributions(name=wheel))
