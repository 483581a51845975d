"""Connects to a Ray cluster, or starts one that only this machine can reach."""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import convprof
from convprof.devices.discovery import gpu_count, install_hint
from convprof.errors import InputError

# Ray reads these as it is imported. Despite its name, the first holds on Linux too: Ray's address is then loopback.
PRIVATE_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_OBJECT_STORE_BYTES = 256 * 2**20  # only kernels' files and lists of problems are large enough to go there


@contextmanager
def ray_session(address: str, device: str) -> Iterator[None]:
    if not re.fullmatch(r"local|auto|ray://\S+|[^\s/]+:[0-9]+", address):
        raise InputError(f"--cluster {address}: expected local, auto, ray://HOST:PORT or HOST:PORT")
    if device not in ("auto", "cpu", "cuda", "cuda:all"):
        raise InputError(
            f"--device {device}: a cluster takes auto, cpu or cuda:all; CUDA_VISIBLE_DEVICES limits a node"
        )
    if not find_spec("ray"):
        raise InputError(f"--cluster needs Ray; {install_hint('ray')}")
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # what Ray prints is not data
        options = _local_options(stack, device) if address == "local" else {}
        import ray

        # Ray's own handler would end the process with no word on how to resume.
        on_terminate = signal.getsignal(signal.SIGTERM)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except (OSError, RuntimeError, ValueError, ImportError) as error:
            cause = str(error).strip().split("\n")[0]
            raise InputError(f"--cluster {address}: cannot {'start' if options else 'reach'} Ray: {cause}") from None
        finally:
            signal.signal(signal.SIGTERM, on_terminate)
        yield


def without_dashboard() -> AbstractContextManager[object]:
    """With include_dashboard=False and usage statistics off, Ray still starts the dashboard's process, which asks the
    clouds' metadata addresses where it is. No option prevents that."""
    return patch("ray._private.node.Node.start_api_server")


def _local_options(stack: ExitStack, device: str) -> dict[str, Any]:
    # The workers get this very convprof, also from an uninstalled checkout.
    paths = filter(None, [str(Path(convprof.__file__).parent.parent), os.environ.get("PYTHONPATH")])
    stack.enter_context(patch.dict(os.environ, PRIVATE_ENVIRONMENT, PYTHONPATH=os.pathsep.join(paths)))
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError("--cluster local cannot keep Ray on loopback, as this process has already imported it")
    stack.enter_context(without_dashboard())
    return {
        "include_dashboard": False,
        "num_cpus": os.cpu_count(),
        "num_gpus": 0 if device == "cpu" else gpu_count(),
        "object_store_memory": _OBJECT_STORE_BYTES,
        # Short, as it holds sockets, whose paths are limited to about 100 bytes.
        "_temp_dir": stack.enter_context(TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)),
    }
