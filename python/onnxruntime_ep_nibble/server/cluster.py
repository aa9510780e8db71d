"""Starts Ray for this machine alone, so that it neither listens to the network nor calls out to it."""

import importlib.util
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from .. import _choose, _count_threads, _devices
from .._runtime import usable_threads

_LOOPBACK = "127.0.0.1"
_STORE_BYTES = 1 << 30  # For the bodies on their way to a replica. Ray would reserve a third of the memory.


class Share(NamedTuple):
    replicas: int
    gpus: int  # Of them all.
    device: str  # This and the next are of each. Ray lets it see only its own GPU.
    threads: int


def share_out(device: str, replicas: int, threads: int | None) -> Share:
    """No replicas stands for one on each device."""
    kind = _choose(device)[0].partition(":")[0]
    if ":" in device or kind not in ("cpu", "cuda"):
        raise ValueError("--replicas needs the device cpu or cuda, with no number: CUDA_VISIBLE_DEVICES chooses GPUs")
    found = sum(name.startswith(kind) for name in _devices())
    replicas = replicas or found
    if kind == "cuda" and replicas > found:
        raise ValueError(f"{replicas} replicas need a GPU each, and there are {found}")
    cores = _count_threads(_choose(device)[1]) if kind == "cuda" else usable_threads()
    return Share(replicas, replicas * (kind == "cuda"), kind, threads or max(cores // replicas, 1))


@contextmanager
def local_cluster(gpus: int) -> Iterator[None]:
    """Ray reads its settings as it is imported, so import it only inside."""
    if importlib.util.find_spec("ray") is None:
        raise RuntimeError('--replicas needs Ray: in a checkout of Nibble, run pip install ".[cli,ray]"')
    os.environ.pop("NIBBLE_API_KEY", None)
    os.environ |= {
        # It is the only switch that makes the loopback the node's address, on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray's ports run code for anyone who is let in, and other users and web pages can reach the loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_SERVE_ENABLE_HA_PROXY": "0",
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
        "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",
        "RAY_SERVE_LOG_TO_STDERR": "0",
        "RAY_enable_worker_prestart": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    import ray
    from ray import serve

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as logs:
        try:
            # Even with no dashboard and no usage reports, that process would ask three clouds for their metadata.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local",
                    num_cpus=0,
                    num_gpus=gpus,
                    object_store_memory=_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=logs,
                )
            serve.start(proxy_location="Disabled", logging_config={"enable_access_log": False})
            yield
        finally:
            ray.shutdown()


def keep_replica_on_loopback() -> None:
    """In a replica's constructor. Ray Serve then opens a port, on every address, with no setting for it."""
    from ray.serve._private import replica

    add_port = vars(replica)["add_port_to_grpc_server"]
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, f"{_LOOPBACK}:0")
