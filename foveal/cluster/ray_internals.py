"""Every private name of Ray's that foveal uses. Check each before raising the cap on Ray.

They are those of Ray 2.61. Check the hooks of `on_ray.AffinityRouter` too, which are public but not
stable.
"""

import logging

import ray
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray.serve._private import replica


def count_cpus() -> int:
    """Returns the cores that a Ray on this machine would have."""
    return int(get_num_cpus())


def log_only_errors() -> None:
    """Quiets Serve and Ray's worker. Ray resets their levels, but keeps filters."""
    for name in ("ray.serve", "ray._private.worker"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


def leave_out_dashboard() -> None:
    """Stops Ray from starting its dashboard process.

    Even with the dashboard turned off, that process starts and queries the clouds' metadata
    addresses.
    """
    Node.start_api_server = lambda *_, **__: None


def keep_replica_on_loopback() -> None:
    """Binds this replica to loopback on a local Ray. Serve would listen on every interface."""
    host = ray.util.get_node_ip_address()
    if host.startswith("127."):
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: listen(server, f"{host}:0")
