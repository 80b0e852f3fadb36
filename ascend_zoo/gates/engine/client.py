"""A vLLM server, over HTTP, as the engine that a gate judges."""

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

PATIENCE = 1800  # seconds, for one answer
MOST_REQUESTS = 64
# A checkpoint's generation_config.json may set any of these.
NEUTRAL: dict[str, Any] = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Client:
    """`settings` are the traits that a server does not publish. Without them its workers are asked."""

    def __init__(self, url: str, api_key: str | None = None, settings: dict[str, Any] | None = None) -> None:
        self.url, self.api_key = url.rstrip("/").removesuffix("/v1"), api_key
        self.inspects, self.settings = settings is None, settings
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        timeout = httpx.Timeout(PATIENCE, connect=10)
        try:
            self.http = httpx.Client(base_url=self.url, headers=headers, timeout=timeout, trust_env=False)
            self.card = self.http.get("/v1/models", timeout=30).raise_for_status().json()["data"][0]
            self.model, self.max_length = self.card["id"], self.card["max_model_len"]
            self.version = self.http.get("/version").raise_for_status().json()["version"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise OSError(f"No vLLM server answers at {url} ({cause}): check --url and --api-key") from None

    @cached_property
    def traits(self) -> Traits:
        settings = self.call_workers("gate_settings")[0] if self.settings is None else self.settings
        cache = next((sample.labels for sample in self.metrics("cache_config_info")), {})
        published: dict[str, Any] = {
            "block_size": int(cache["block_size"]) if cache.get("block_size", "").isdigit() else 128,
            "prefix_caching": cache.get("enable_prefix_caching") != "False",
        }
        published |= settings | {
            "max_num_seqs": min(settings["max_num_seqs"] * len(self.replicas), MOST_REQUESTS)
        }
        return Traits(max_length=self.max_length, replicas=len(self.replicas), **published)

    @cached_property
    def replicas(self) -> list[str]:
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

    def post(self, path: str, replica: str | None = None, **body: Any) -> Any:
        headers = {"X-data-parallel-rank": replica} if replica and len(self.replicas) > 1 else {}
        return self.send("POST", path, json={"model": self.model} | body, headers=headers).json()

    def call_workers(self, method: str, *arguments: Any) -> list[Any]:
        """The results of the first replica's ranks. plugin/worker/inspection.py has the methods."""
        return self.post("/collective_rpc", method=method, args=list(map(str, arguments)))["results"]

    def together(self, ask: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
        pool = ThreadPoolExecutor(MOST_REQUESTS)
        try:
            return list(tqdm(pool.map(ask, items), label, len(items), leave=False, disable=None))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        def ask(request: Request) -> Answer:
            if request.replica is not None:
                return self.answer(request, self.replicas[request.replica])
            # Each replica has a prefix cache of its own, so a long prompt always goes to the same one.
            replica = self.replicas[request.prompt[0] % len(self.replicas)]
            return self.answer(request, replica if len(request.prompt) >= SHORT else None)

        return self.together(ask, requests, "requests")

    def answer(self, request: Request, replica: str | None) -> Answer:
        (choice,) = self.post(
            "/v1/completions",
            replica,
            prompt=request.prompt,
            max_tokens=request.wanted,
            temperature=float(request.seed is not None),
            seed=request.seed,
            ignore_eos=True,
            logprobs=TOP,
            prompt_logprobs=TOP if request.scores_prompt else None,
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
        if not self.inspects:
            return None
        self.call_workers("start_trace", first, stride)
        answer, trace = self.answer(request, self.replicas[0]), {}  # type: ignore[var-annotated]
        for stage in self.call_workers("stop_trace"):  # of the pipeline, in order
            for position, streams in stage:
                trace.setdefault(position, []).extend(streams)
        return answer, trace


def as_row(entries: Iterable[tuple[str, float | None]]) -> Row:
    """JSON has no NaN, so vLLM may send null."""
    return {
        int(key.removeprefix("token_id:")): math.nan if value is None else value for key, value in entries
    }
