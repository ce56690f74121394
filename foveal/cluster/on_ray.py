"""Deploys and routes to the replicas. Only this module and `ray_internals` import Ray."""

import asyncio
import logging
import os
import re
import socket
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

import ray
from ray import serve
from ray.serve import Application
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import (
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)
from ray.serve.schema import ApplicationStatusOverview

from foveal.api.app import create_app
from foveal.api.store import Conversations, SharedStore
from foveal.cluster import ray_internals
from foveal.cluster.affinity import AffinityTable
from foveal.cluster.backend import RayBackend
from foveal.cluster.replica import Replica
from foveal.config.environment import check_lora_switch, read_variable, read_vllm_variables
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError, brief
from foveal.service.catalog.single import SingleModel
from foveal.utils import log_format

logger = logging.getLogger(__name__)

AnySettings = TypeVar("AnySettings", Settings, ServerSettings)

_QUIET = {"log_level": "ERROR", "enable_access_log": False}  # the front logs each request
_SET_BY_SERVE = {"host", "port", "ray_address", "ssl_certfile", "ssl_keyfile", "log_format"}
_MAX_LOOKUPS = 8  # that a front has open with the others; Ray puts no bound on broadcasts
_LOOKUP_TIMEOUT = 10
_SPARE_REQUESTS = 16  # so that a full replica, and not Ray, refuses the request


@dataclass(frozen=True)
class Reservation:
    """The resources of one replica, by Ray's names for them."""

    num_cpus: int
    num_gpus: int


class AffinityRouter(RequestRouter):
    """Prefers the replica that has a request's first image, and avoids those that refused it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity = AffinityTable()
        self._open: dict[str, str] = {}  # each request's replica

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Returns replicas in tiers of preference. Ray takes the shortest queue within a tier."""
        routing = {}
        if pending_request:
            routing = pending_request.kwargs
            pending_request.routing_context.should_backoff = True
        named = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        names = [name for name in named if name not in routing.get("avoided", ())] or list(named)
        tiers = [names]
        key = routing.get("affinity")
        if key:
            loads = Counter(self._open.values())
            preferred = self._affinity.choose(key, {name: loads[name] for name in names})
            tiers.insert(0, [preferred])
        return [[named[name] for name in tier] for tier in tiers]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        self._open[pending_request.metadata.internal_request_id] = replica_id.unique_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open.pop(internal_request_id, None)


class ServedReplica(Replica):
    """A Replica as a deployment, which Serve counts as ready once its constructor has returned."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        ray_internals.keep_replica_on_loopback()
        super().__init__(serve.get_replica_context().replica_id.unique_id, settings)
        await self.start()


class Front:
    """Serves the routes behind Ray Serve's own HTTP proxy."""

    def __init__(
        self, replicas: DeploymentHandle, settings: Settings, options: ServerSettings
    ) -> None:
        ray_internals.keep_replica_on_loopback()
        self._backend = RayBackend(settings, replicas)
        self._options = options
        self._store = SharedStore(
            max_bytes=options.response_store_bytes,
            seconds=options.response_store_seconds,
            ask_fronts=self._ask_fronts,
        )
        self._lookups = ThreadPoolExecutor(_MAX_LOOKUPS, "foveal-lookup")
        context = serve.get_replica_context()
        self._fronts = serve.get_deployment_handle(context.deployment, context.app_name)
        log_format.log_to_stderr("foveal")
        logging.getLogger("foveal").setLevel(logging.INFO)

    async def __serve_build_asgi_app__(self) -> Any:
        await self._backend.start()
        self._watching = asyncio.create_task(self._backend.watch())
        catalog = SingleModel(self._backend, self._options.served_model_name)
        return create_app(catalog, self._options, self._store)

    async def get_all(self, keys: Collection[str]) -> Conversations:
        """Gives another front those of the conversations that this one holds."""
        return self._store.get_all(keys)

    async def discard_all(self, keys: Collection[str]) -> Conversations:
        self._store.discard_all(keys)
        return {}

    async def _ask_fronts(self, method: str, keys: Collection[str]) -> list[Conversations | None]:
        def ask() -> list[Conversations | None]:
            # The async version would lose every reply if one front were frozen.
            response = self._fronts.broadcast(method, keys)
            replies = response.results(timeout_s=_LOOKUP_TIMEOUT, return_exceptions=True)
            return [reply if isinstance(reply, dict) else None for reply in replies]

        return await asyncio.get_running_loop().run_in_executor(self._lookups, ask)


def build_app(args: Mapping[str, Any]) -> Application:
    arguments = {name.replace("-", "_"): value for name, value in args.items()}
    fallbacks = read_vllm_variables()
    settings = _take_settings(Settings, arguments, fallbacks)
    options = _take_settings(ServerSettings, arguments, fallbacks)
    if arguments:
        name = next(iter(arguments))
        place = "set in Ray Serve's own config" if name in _SET_BY_SERVE else "not a foveal setting"
        raise ConfigError(f"The application's args have {name}, which is {place}; leave it out.")
    if options.idle_timeout:
        raise ConfigError("Replicas keep their model loaded; leave idle_timeout out.")
    check_lora_switch(options.allowed_lora_path)
    if settings.enable_lora or options.lora_modules or options.allowed_lora_path:
        raise ConfigError("A cluster's replicas take no adapters; give the adapter as the model.")
    front = serve.deployment(
        serve.ingress()(Front),
        name="front",
        ray_actor_options={"num_cpus": 0},
        **_shared_options(settings, options),
    )
    return front.bind(_replicas(settings, options), settings, options)


def _take_settings(
    kind: type[AnySettings], arguments: dict[str, Any], fallbacks: Mapping[str, Any]
) -> AnySettings:
    """Makes settings from the arguments, which it removes, and then from the environment."""
    values = {}
    for setting in fields(kind):
        name = setting.name
        if name in _SET_BY_SERVE:
            continue
        if name in arguments:
            values[name] = arguments.pop(name)
            continue
        value = read_variable(setting) or fallbacks.get(name)
        if value is not None:
            values[name] = value
    return kind(**values)


def _shared_options(settings: Settings, options: ServerSettings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": settings.max_queued_requests + _SPARE_REQUESTS,
        "graceful_shutdown_timeout_s": options.shutdown_grace,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": _QUIET,
    }


def _replicas(settings: Settings, options: ServerSettings) -> Application:
    deployment = serve.deployment(
        ServedReplica,
        name="replica",
        num_replicas=options.data_parallel_size,
        ray_actor_options=asdict(_reservation(settings, options)),
        request_router_config=RequestRouterConfig(
            request_router_class=f"{__name__}.AffinityRouter"
        ),
        max_constructor_retry_count=1,  # a model that fails to load would fail again
        health_check_period_s=2,
        health_check_timeout_s=10,
        **_shared_options(settings, options),
    )
    return deployment.bind(settings)


def _reservation(settings: Settings, options: ServerSettings) -> Reservation:
    """Returns a replica's resources: its GPUs, and the most cores that let every replica fit."""
    if ":" in settings.device:
        raise ConfigError(
            f"--device {settings.device} cannot be used with replicas, whose GPUs Ray picks; use "
            "--device cuda, and CUDA_VISIBLE_DEVICES."
        )
    nodes = _nodes()
    has_gpus = any(node.get("GPU") for node in nodes)
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_gpus)
    cores = [int(node.get("CPU", 0)) for node in nodes if node.get("GPU") or not on_gpu]
    return Reservation(
        num_cpus=options.cpus_per_replica or _share_cores(cores, options.data_parallel_size),
        num_gpus=settings.tensor_parallel_size if on_gpu else 0,
    )


def _share_cores(cores_by_node: list[int], num_replicas: int) -> int:
    """Returns the most cores for each replica with which all of them fit the nodes."""
    for share in range(max(cores_by_node, default=1), 1, -1):
        if sum(cores // share for cores in cores_by_node) >= num_replicas:
            return share
    return 1


def _nodes() -> list[dict[str, float]]:
    """Returns the resources of each living node."""
    if not ray.is_initialized():
        return []
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _count_replicas_that_fit(reservation: Reservation) -> int:
    total = 0
    for node in _nodes():
        room = int(node.get("CPU", 0)) // reservation.num_cpus
        if reservation.num_gpus:
            room = min(room, int(node.get("GPU", 0)) // reservation.num_gpus)
        total += room
    return total


class ManagedRayBackend(RayBackend):
    """A RayBackend that deploys its own replicas, and removes them when it closes."""

    def __init__(self, settings: Settings, options: ServerSettings) -> None:
        super().__init__(settings)
        self._options = options
        # The name is the same after a kill, so that the next start replaces the orphaned replicas.
        self._name = f"foveal-{socket.gethostname()}-{options.port or os.getpid()}"
        # Ray's processes end with the thread that started them, so this thread is kept.
        self._thread = ThreadPoolExecutor(1, "foveal-ray")

    async def start(self) -> str:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._deploy)
        while (status := await asyncio.to_thread(self._progress)).status != "RUNNING":
            if status.status == "DEPLOY_FAILED":
                causes = "\n".join(part.message for part in status.deployments.values())
                cause = re.findall(r"(?m)^\S*Error: (.*)", causes) or [status.message]
                raise ConfigError(cause[-1])
            await asyncio.sleep(0.2)
        return await super().start()

    async def aclose(self) -> None:
        await super().aclose()
        if self._options.ray_address and not ray.is_initialized():
            return  # nothing is deployed, and the thread may be connecting for minutes yet
        await asyncio.get_running_loop().run_in_executor(self._thread, self._take_down)

    def _progress(self) -> ApplicationStatusOverview:
        return serve.status().applications[self._name]

    def _deploy(self) -> None:
        ray_internals.log_only_errors()
        self._connect()
        options = self._options
        reservation = _reservation(self.settings, options)
        room = _count_replicas_that_fit(reservation)
        if room < options.data_parallel_size:
            lack = (
                f"Ray has room for {room} of {options.data_parallel_size} replicas, at "
                f"{reservation.num_cpus} CPUs and {reservation.num_gpus} GPUs of one node each"
            )
            if not options.ray_address:
                raise ConfigError(f"{lack}; lower --data-parallel-size, or --cpus-per-replica.")
            logger.warning("%s. Waiting for more nodes.", lack)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        target = serve.RunTarget(_replicas(self.settings, options), self._name, route_prefix=None)
        (self.deployment,) = serve.run_many([target], wait_for_applications_running=False)

    def _connect(self) -> None:
        address = self._options.ray_address
        local_options = {}
        if not address:
            ray_internals.leave_out_dashboard()
            local_options = {
                "include_dashboard": False,
                "resources": {"TPU": 0},  # or Ray would query Google's metadata server for TPUs
                "num_cpus": max(ray_internals.count_cpus(), self._options.data_parallel_size),
            }
        try:
            # The address is tried first, because Ray itself would retry for a quarter of an hour.
            if found := re.fullmatch(r"(?:ray://)?\[?(.+?)]?:(\d+)", address or ""):
                socket.create_connection((found[1], int(found[2])), timeout=10).close()
            ray.init(address or "local", logging_level=logging.ERROR, **local_options)
        except (OSError, ValueError, OverflowError, RuntimeError) as error:
            remedy = "check --ray-address, such as auto or HOST:6379" if address else "see /tmp/ray"
            raise ConfigError(f"Ray could not be reached ({brief(error)}); {remedy}.") from error

    def _take_down(self) -> None:
        if self.deployment and self._options.ray_address:
            with suppress(ray.exceptions.RayError):  # the cluster has already stopped
                serve.delete(self._name)
                # A Serve that foveal started has no HTTP proxy, which its next user would need.
                status = serve.status()
                if not (status.applications or status.proxies):
                    serve.shutdown()
        ray.shutdown()
