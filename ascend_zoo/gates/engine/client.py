"""The gate's `Engine`, implemented as an HTTP client of a vLLM server."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from tqdm import tqdm

from ascend_zoo.gates.engine.protocol import TOP, Answer, Counters, EngineFailure, Request, Row, Trace, Traits
from ascend_zoo.gates.parity.workload import SHORT

TIMEOUT_SECONDS = 1800  # for one response
MAX_CONCURRENCY = 64
# Sent with each request, to override any defaults in the checkpoint's generation_config.json
NEUTRAL: dict[str, Any] = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Client:
    """`settings` are the traits that a server does not publish. Without them its workers are asked."""

    def __init__(self, url: str, api_key: str | None = None, settings: dict[str, Any] | None = None) -> None:
        self.url, self.api_key = url.rstrip("/").removesuffix("/v1"), api_key
        self.settings = settings
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        timeout = httpx.Timeout(TIMEOUT_SECONDS, connect=10)
        try:
            self.http = httpx.Client(base_url=self.url, headers=headers, timeout=timeout, trust_env=False)
            card = self.http.get("/v1/models", timeout=30).raise_for_status().json()["data"][0]
            self.model, self.max_length = card["id"], card["max_model_len"]
            self.version = self.http.get("/version").raise_for_status().json()["version"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(f"No vLLM server answers at {url} ({cause}): check --url and --api-key") from None

    @cached_property
    def traits(self) -> Traits:
        settings = self.call_workers("gate_settings")[0] if self.settings is None else self.settings
        cache = next((sample.labels for sample in self.metrics("cache_config_info")), {})
        block_size = int(cache["block_size"]) if cache.get("block_size", "").isdigit() else 128
        prefix_caching, dp_size = cache.get("enable_prefix_caching") != "False", len(self.dp_ranks)
        traits: dict[str, Any] = {"block_size": block_size, "prefix_caching": prefix_caching} | settings
        traits["max_num_seqs"] = min(settings["max_num_seqs"] * dp_size, MAX_CONCURRENCY)
        return Traits(max_length=self.max_length, replicas=dp_size, **traits)

    @cached_property
    def dp_ranks(self) -> list[str]:
        engines = {sample.labels["engine"] for sample in self.metrics("cache_config_info")}
        return sorted(engines, key=int) or ["0"]

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.http.request(method, path, **options)
        except httpx.TransportError as error:
            raise EngineFailure(f"{path} got no answer: {error!r}") from None
        # vLLM reports a NaN or an infinity that it cannot encode as the request's fault.
        if response.is_server_error or (response.is_error and "JSON compliant" in response.text):
            raise EngineFailure(f"{path} answered {response.status_code}: {response.text[:500]}")
        if response.is_error:
            raise ValueError(f"The server refused the gate's request to {path}: {response.text[:500]}")
        return response

    def post(self, path: str, dp_rank: str | None = None, **body: Any) -> Any:
        headers = {"X-data-parallel-rank": dp_rank} if dp_rank and len(self.dp_ranks) > 1 else {}
        return self.send("POST", path, json={"model": self.model} | body, headers=headers).json()

    def call_workers(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of plugin/worker/inspection.py. Gives one result for each worker of DP rank 0."""
        return self.post("/collective_rpc", method=method, args=list(map(str, arguments)))["results"]

    def map_concurrently(self, ask: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
        pool = ThreadPoolExecutor(MAX_CONCURRENCY)
        try:
            return list(tqdm(pool.map(ask, items), label, len(items), leave=False, disable=None))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        def ask(request: Request) -> Answer:
            if request.dp_rank is not None:
                return self.answer(request, self.dp_ranks[request.dp_rank])
            # Each DP rank has its own prefix cache, so a long prompt always goes to the same one.
            dp_rank = self.dp_ranks[request.prompt[0] % len(self.dp_ranks)]
            return self.answer(request, dp_rank if len(request.prompt) >= SHORT else None)

        return self.map_concurrently(ask, requests, "requests")

    def answer(self, request: Request, dp_rank: str | None) -> Answer:
        (choice,) = self.post(
            "/v1/completions",
            dp_rank,
            prompt=request.prompt,
            max_tokens=request.max_tokens,
            temperature=float(request.seed is not None),
            seed=request.seed,
            ignore_eos=True,
            logprobs=TOP,
            prompt_logprobs=TOP if request.prompt_logprobs else None,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
            **NEUTRAL,
        )["choices"]
        scored = (choice.get("prompt_logprobs") or [])[1:]
        rows = [as_row((token, entry["logprob"]) for token, entry in row.items()) for row in scored]
        rows += [as_row(row.items()) for row in choice["logprobs"]["top_logprobs"]]
        if any(value > 0.01 for row in rows for value in row.values()):
            raise ValueError("The server reports logits: start it with --logprobs-mode raw_logprobs")
        return Answer(choice["token_ids"], rows)

    def metrics(self, name: str) -> list[Sample]:
        families = text_string_to_metric_families(self.send("GET", "/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]

    def counters(self) -> Counters:
        accepted: dict[int, int] = {}
        for sample in self.metrics("spec_decode_num_accepted_tokens_per_pos_total"):
            position = int(sample.labels["position"])
            accepted[position] = accepted.get(position, 0) + int(sample.value)
        names = ("prefix_cache_hits_total", "spec_decode_num_drafts_total")
        hits, drafts = (int(sum(sample.value for sample in self.metrics(name))) for name in names)
        return Counters(hits, drafts, [accepted[position] for position in sorted(accepted)])

    def trace(self, request: Request, first: int, stride: int) -> tuple[Answer, Trace] | None:
        if self.settings is not None:  # a server that the gate did not start has no tracing methods
            return None
        self.call_workers("start_trace", first, stride)
        answer = self.answer(request, self.dp_ranks[0])
        trace: Trace = {}
        for stage in self.call_workers("stop_trace"):  # pipeline stages, in order
            for position, streams in stage:
                trace.setdefault(position, []).extend(streams)
        return answer, trace


def as_row(entries: Iterable[tuple[str, float | None]]) -> Row:
    """JSON has no NaN, so vLLM may send null."""
    return {int(key.removeprefix("token_id:")): math.nan if x is None else x for key, x in entries}
