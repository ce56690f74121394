"""Serve a model over OpenAI's chat API."""

import argparse
import gc
import logging
from pathlib import Path

from foveal.cli.flags import add_flags, read_settings
from foveal.config.settings import ServerSettings, Settings
from foveal.errors import ConfigError
from foveal.utils import memory


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    parser.add_argument("name", nargs="?", metavar="MODEL", help="The same as --model.")
    add_flags(parser, ServerSettings)
    add_flags(parser, Settings)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.name and args.model and args.name != args.model:
        raise ConfigError("MODEL and --model name two models; give one of them.")
    for host in args.allowed_media_domains or ():
        if Path(host, "config.json").is_file():
            raise ConfigError(f"--allowed-media-domains read {host} as a host; put MODEL first.")
    args.model = args.model or args.name
    settings, options = read_settings(args, Settings), read_settings(args, ServerSettings)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR, force=True
    )
    logging.getLogger("foveal").setLevel(logging.INFO)

    memory.leave_out_triton()
    gc.disable()  # until the server is ready, since imports create little garbage
    from foveal.api.server import serve
    from foveal.cli.loop import run_to_end
    from foveal.cluster import open_cluster
    from foveal.service.core import Service

    has_replicas = options.data_parallel_size > 1 or options.ray_address
    if options.cpus_per_replica and not has_replicas:
        raise ConfigError(
            "--cpus-per-replica needs --data-parallel-size or --ray-address; add one."
        )
    if has_replicas:
        run_to_end(serve(open_cluster(settings, options), options))
    else:
        run_to_end(serve(Service(settings, owns_process=True), options))
    return 0
