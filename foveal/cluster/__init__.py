"""Runs replicas of the service on Ray Serve, behind the same routes."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError
from foveal.service.backend import Backend

__all__ = ["build_app"]

# Ray reads these as it is imported. Despite its name, the first binds it to loopback on any system.
PRIVATE_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_QUIET_RAY = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # its handler reports SIGTERM as a crash
    "GRPC_VERBOSITY": "ERROR",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Ray warns of its own calls
    "RAY_COLOR_PREFIX": "0",
}


def build_app(args: Mapping[str, Any]) -> Any:
    """Returns a Ray Serve application. `args` are settings, by names such as max_model_len."""
    _require_ray("foveal.cluster.build_app")
    from foveal.cluster import on_ray

    return on_ray.build_app(args)


def open_cluster(settings: Settings, options: ServerSettings) -> Backend:
    _require_ray("--ray-address" if options.ray_address else "--data-parallel-size")
    for name, value in _QUIET_RAY.items():
        os.environ.setdefault(name, value)
    if not options.ray_address or options.ray_address.startswith(("127.", "localhost:")):
        os.environ.update(PRIVATE_RAY)
    from foveal.cluster import on_ray

    return on_ray.ManagedRayBackend(settings, options)


def _require_ray(feature: str) -> None:
    if not (find_spec("ray") and find_spec("grpc")):  # Ray alone lacks what Serve needs
        raise ConfigError(f"{feature} needs Ray Serve; install it with: pip install 'foveal[ray]'")
