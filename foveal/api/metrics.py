"""Prometheus metrics, under vLLM's names wherever vLLM has the same one."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foveal.api.process_metrics import ProcessTreeCollector
from foveal.service.backend import Status
from foveal.service.trace import FIRST_TOKEN, Trace

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = (1, 5, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 50000, 200000)
_STAGES = {
    "read": ("request_read_seconds", "Time to receive and parse a request's body."),
    "load": ("model_load_wait_seconds", "Time spent waiting for a model to load."),
    "fetch": ("image_fetch_seconds", "Time to get a request's image files."),
    "decode": ("image_decode_seconds", "Time to decode a request's image files."),
    "preprocess": ("preprocess_seconds", "Time to preprocess a request's images and tokenise it."),
    "queue": ("request_queue_time_seconds", "Time before the first token spent waiting."),
    "encoder": ("encoder_seconds", "Time that a request's tiles took in the vision encoder."),
    "prefill": ("request_prefill_time_seconds", "Time that a request's prompt took in the model."),
    FIRST_TOKEN: ("time_to_first_token_seconds", "Time from arrival to the first token."),
}
_GAUGES = {
    "num_running": ("num_requests_running", "Answers that the engine is working on."),
    "num_waiting": ("num_requests_waiting", "Requests that it is not working on."),
    "kv_cache_usage": ("kv_cache_usage_perc", "Fraction of KV blocks in use, 0 to 1."),
    "num_engines_up": ("engine_up", "Engines that are running."),
}
_ENGINE_COUNTS = {
    "preemptions": ("num_preemptions", "Sequences preempted because the KV cache was full."),
    "prefix_queries": ("prefix_cache_queries", "Prompt tokens looked up in the KV cache."),
    "prefix_hits": ("prefix_cache_hits", "Prompt tokens found in the KV cache."),
    "encoder_queries": ("encoder_cache_queries", "Tiles looked up in the encoder cache."),
    "encoder_hits": ("encoder_cache_hits", "Tiles found in the encoder cache."),
    "restarts": ("engine_restarts", "Times the engine was restarted."),
    "loads": ("model_loads", "Times the model was loaded, where models load on demand."),
}


class Metrics(Collector):
    """Records each request as it ends, and reports each model's status when it is scraped."""

    def __init__(self, models: Sequence[str]) -> None:
        self._default_model = models[0] if len(models) == 1 else ""  # for a request that names none
        self._while_loading = dict.fromkeys(models, Status())
        self._statuses: Mapping[str, Status] = self._while_loading
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._registry.register(ProcessTreeCollector())

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"foveal:{name}", text, ["model_name", *labels], registry=self._registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(
                f"foveal:{name}", text, ["model_name"], registry=self._registry, buckets=buckets
            )

        self._stages = {stage: histogram(name, text) for stage, (name, text) in _STAGES.items()}
        self._latency = histogram("e2e_request_latency_seconds", "Time from arrival to the end.")
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "Mean time between a request's tokens."
        )
        self._prompts = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._answers = histogram("request_generation_tokens", "Tokens in an answer.", _TOKENS)
        self._totals = {
            field: counter(name, text)
            for field, name, text in [
                ("prompt_tokens", "prompt_tokens", "Prompt tokens of answered requests."),
                ("completion_tokens", "generation_tokens", "Tokens generated."),
                ("draft_tokens", "spec_decode_num_draft_tokens", "Draft tokens verified."),
                ("accepted_tokens", "spec_decode_num_accepted_tokens", "Draft tokens accepted."),
                ("drafter_tokens", "drafter_tokens", "Drafter tokens verified."),
                ("accepted_drafter_tokens", "drafter_accepted_tokens", "Drafter tokens accepted."),
                ("num_images", "mm_cache_queries", "Images looked up in the image cache."),
                ("num_images_cached", "mm_cache_hits", "Images found in the image cache."),
            ]
        }
        self._successes = counter("request_success", "Finished answers.", "finished_reason")
        self._requests = counter("http_requests", "Ended requests.", "status", "outcome")
        histograms = [self._latency, self._per_token, self._prompts, self._answers]
        for metric in (*histograms, *self._stages.values(), *self._totals.values()):
            for model in models:
                metric.labels(model)  # so that it is there from the start

    def record(self, trace: Trace, status: int, outcome: str) -> None:
        model = trace.model or self._default_model
        self._requests.labels(model, status, outcome).inc()
        for stage, seconds in trace.seconds.items():
            self._stages[stage].labels(model).observe(seconds)
        if FIRST_TOKEN not in trace.seconds:
            return
        for field, total in self._totals.items():
            total.labels(model).inc(getattr(trace, field))
        for reason in trace.finish_reasons:
            self._successes.labels(model, reason).inc()
        self._latency.labels(model).observe(trace.elapsed)
        self._prompts.labels(model).observe(trace.prompt_tokens)
        self._answers.labels(model).observe(trace.completion_tokens)
        if trace.completion_tokens > 1:
            decoding = trace.elapsed - trace.seconds[FIRST_TOKEN]
            self._per_token.labels(model).observe(decoding / (trace.completion_tokens - 1))

    def collect(self) -> Iterator[Metric]:
        for field, (name, text) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"foveal:{name}", text, labels=["model_name"])
            for model, status in self._statuses.items():
                gauge.add_metric([model], getattr(status, field))
            yield gauge
        for field, (name, text) in _ENGINE_COUNTS.items():
            counter = CounterMetricFamily(f"foveal:{name}", text, labels=["model_name"])
            for model, status in self._statuses.items():
                counter.add_metric([model], status.counts[field])
            yield counter

    def render(self, statuses: Mapping[str, Status]) -> bytes:
        self._statuses = statuses or self._while_loading
        return generate_latest(self._registry)
