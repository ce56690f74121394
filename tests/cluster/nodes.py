"""A Ray cluster of two nodes on loopback, which lasts until standard input closes.

Each line there is a Serve config to deploy, as the dashboard would for `serve deploy`.
"""

import json
import os
import sys

from foveal.cluster import PRIVATE_RAY


def main():
    os.environ.update(PRIVATE_RAY)
    # Ray's one proxy would otherwise never send a request to a front on the other node.
    os.environ["RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING"] = "0"
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    from foveal.cluster.ray_internals import leave_out_dashboard

    leave_out_dashboard()
    node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node)
    try:
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        for line in sys.stdin:
            config = ServeDeploySchema.model_validate(json.loads(line))
            ray.init(cluster.address, ignore_reinit_error=True)
            serve.start("HeadOnly", config.http_options.model_dump(exclude_unset=True))
            _get_global_client().deploy_apps(config)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
