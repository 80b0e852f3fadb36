"""Reads --kv-transfer-config: a Mooncake connector, the offloading connector, or MultiConnector of both."""

from contextlib import suppress
from dataclasses import asdict, replace
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field, ValidationError, field_validator
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from ascend_zoo.plugin.config.settings import Section
from ascend_zoo.runtime.device import GIB

MOONCAKE, OFFLOADING, MULTI = "MooncakeConnectorV1", "OffloadingConnector", "MultiConnector"
MODULE = "ascend_zoo.plugin.kv.disaggregation"
Keys = TypeVar("Keys", bound=Section)


class Allowed(NamedTuple):
    """An entry of `prefillers`: ADDRESS or NETWORK, and perhaps :PORT or :FIRST-LAST."""

    network: IPv4Network | IPv6Network
    ports: range

    @classmethod
    def parse(cls, text: str) -> "Allowed":
        with suppress(ValueError):
            return cls(ip_network(text), range(1, 1 << 16))
        with suppress(ValueError):
            network, _, ports = text.rpartition(":")
            first, _, last = ports.partition("-")
            return cls(ip_network(network.strip("[]")), range(int(first), int(last or first) + 1))
        raise ValueError(f"{text!r} is not like 10.0.0.1, 10.0.0.0/24 or 10.0.0.1:30000-30001")


class Disaggregation(Section):
    """The keys of a Mooncake connector's kv_connector_extra_config."""

    prefillers: list[str] = Field(default_factory=list)
    """Required on a decoder: every address or network that it may connect to, such as `10.0.1.1`,
    `10.0.1.0/24` or `10.0.1.0/24:30000-30001`. Host names are refused."""
    kv_lease_duration: int = Field(30, ge=6)
    """The seconds for which a prefiller keeps a prompt. A decoder renews the lease after a sixth of them."""
    mooncake_protocol: Literal["ascend", "tcp"] | None = None
    """Without it, `"ascend"` on an NPU and `"tcp"` on a CPU."""
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"
    """`"fail"` or `"recompute"`. Give it beside `kv_role`, from where it is copied."""
    prefill: dict[str, Any] | None = None
    """vllm-ascend's. Not needed, since the two sides tell each other their layouts."""
    decode: dict[str, Any] | None = None
    """The same."""
    use_ascend_direct: bool = True
    """vllm-ascend's. It has no effect."""

    @field_validator("prefillers")
    @classmethod
    def addresses(cls, texts: list[str]) -> list[str]:
        for text in texts:
            Allowed.parse(text)
        return texts

    def protocol(self, *, on_npu: bool) -> str:
        return self.mooncake_protocol or ("ascend" if on_npu else "tcp")

    def allows(self, host: str, port: int | None = None) -> bool:
        """Whether a decoder may dial the host. A name never passes, since it could resolve to anything."""
        with suppress(ValueError):
            return "%" not in host and any(  # an IPv6 zone may hold any text
                ip_address(host) in network and (port is None or port in ports)
                for network, ports in map(Allowed.parse, self.prefillers)
            )
        return False


def read_keys(kind: type[Keys], transfer: KVTransferConfig) -> Keys:
    try:
        return kind.model_validate(transfer.kv_connector_extra_config)
    except ValidationError as error:
        faults = "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise ValueError(
            f"--kv-transfer-config kv_connector_extra_config {faults}. "
            f"Its keys are {', '.join(kind.model_fields)}."
        ) from None


def listed(transfer: KVTransferConfig | None) -> list[KVTransferConfig]:
    if transfer is None or transfer.kv_connector != MULTI:
        return [transfer] if transfer else []
    children = transfer.kv_connector_extra_config.get("connectors")
    if not (children and isinstance(children, list) and len(transfer.kv_connector_extra_config) == 1):
        raise ValueError(f"{MULTI} takes one key in kv_connector_extra_config; give a list of connectors.")
    try:
        return [KVTransferConfig(**{"engine_id": transfer.engine_id, **child}) for child in children]
    except TypeError:
        raise ValueError(f"Each of {MULTI}'s connectors must be a JSON object; mend the list.") from None


def connectors(config: VllmConfig) -> dict[str, KVTransferConfig]:
    """The accepted connectors by name, in the order of MultiConnector's metadata."""
    return {each.kv_connector: each for each in listed(config.kv_transfer_config)}


def set_connectors(config: VllmConfig, by_name: dict[str, KVTransferConfig]) -> None:
    """vLLM recomputes every failed load. Under the policy "fail", our scheduler ends the request first."""
    first, *others = ordered = [by_name[name] for name in (MOONCAKE, OFFLOADING) if name in by_name]
    if others:
        extra = {"connectors": [asdict(each) for each in ordered]}
        first = KVTransferConfig(kv_connector=MULTI, kv_role=first.kv_role, kv_connector_extra_config=extra)
    config.kv_transfer_config = replace(first, kv_load_failure_policy="recompute")


def accept_connectors(config: VllmConfig) -> None:
    """Check the connectors and point vLLM at ours, before it imports any."""
    given, by_name = listed(config.kv_transfer_config), {}
    for each in given:
        name, module = each.kv_connector, each.kv_connector_module_path or ""
        if name in (MOONCAKE, "MooncakeHybridConnector") and module.partition(".")[0] in ("", "vllm_ascend"):
            each = adopt(each, config)
        elif (name, module) not in ((OFFLOADING, ""), (MOONCAKE, MODULE)):
            raise ValueError(
                f"ascend-zoo does not support --kv-transfer-config with the connector "
                f"{module}{'.' * bool(module)}{name}; use {MOONCAKE} to disaggregate prefill and decode, "
                f"behind a proxy that calls the prefiller first, or {OFFLOADING} for host offload."
            )
        by_name[each.kv_connector] = each
    if len(by_name) < len(given):
        raise ValueError(f"{MULTI} lists one kind of connector twice; drop one.")
    if (size := config.cache_config.kv_offloading_size) is not None:
        offloading = by_name.get(OFFLOADING) or KVTransferConfig(kv_connector=OFFLOADING, kv_role="kv_both")
        extra = offloading.kv_connector_extra_config | {"cpu_bytes_to_use": size * GIB}
        by_name[OFFLOADING] = replace(offloading, kv_connector_extra_config=extra)
        config.cache_config.kv_offloading_size = None
    if MOONCAKE in by_name:
        with suppress(ValueError):  # it is registered already. MultiConnector's metrics look it up by name
            KVConnectorFactory.register_connector(MOONCAKE, MODULE, MOONCAKE)
    if by_name:
        set_connectors(config, by_name)


def adopt(transfer: KVTransferConfig, config: VllmConfig) -> KVTransferConfig:
    """vllm-ascend's connector becomes ours."""
    asked, parallel = read_keys(Disaggregation, transfer), config.parallel_config
    is_decoder = transfer.kv_role == "kv_consumer"
    faults = {
        "A server either prefills or decodes; set kv_role to kv_producer or kv_consumer.": (
            transfer.kv_role == "kv_both"
        ),
        "A decoder dials only the prefillers that --kv-transfer-config names; add their addresses to its "
        'kv_connector_extra_config, as in "prefillers": ["10.0.0.1", "10.0.1.0/24"].': (
            is_decoder and not asked.prefillers
        ),
        "vLLM cannot load a prefiller's cache into pipeline stages; "
        "drop --pipeline-parallel-size on the decoder.": is_decoder and parallel.pipeline_parallel_size > 1,
        f"kv_port {transfer.kv_port} leaves no port for each replica; choose one from 1 to 65000.": (
            not 0 < transfer.kv_port <= (1 << 16) - parallel.data_parallel_size
        ),
        "ascend-zoo does not support enable_kv_checksum; drop it.": getattr(
            config.kv_transfer_config, "enable_kv_checksum", False
        ),
        "Only text generation can be disaggregated; drop --kv-transfer-config.": (
            config.model_config.runner_type != "generate"
        ),
    }
    if any(faults.values()):
        raise ValueError("\n".join(fault for fault, found in faults.items() if found))
    extra = asked.model_dump()
    if "recompute" in (transfer.kv_load_failure_policy, config.kv_transfer_config.kv_load_failure_policy):
        extra["kv_load_failure_policy"] = "recompute"
    return replace(
        transfer,
        kv_connector=MOONCAKE,
        kv_connector_module_path=MODULE,
        kv_connector_extra_config=extra,
    )
