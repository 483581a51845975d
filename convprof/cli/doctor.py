"""convprof doctor: what can run here."""

import sys

import click

from convprof.errors import InputError
from convprof.text import printable


@click.command(short_help="List the devices, kernels and sets available here, and how to get the others.")
def doctor() -> None:
    """List the devices, kernels and problem sets available here, and what installs each missing one."""
    from convprof.backends.cuda.cache import CompileError, cache_dir, require_writable
    from convprof.backends.cuda.compilers import nvrtc_version
    from convprof.backends.discovery import cuda_extra, gpu_count, install_hint, open_device
    from convprof.kernel.catalog import select
    from convprof.kernel.loading import load
    from convprof.problems.sources import load_problems, shipped_sets
    from convprof.report.tables import write_table

    devices, usable = [{"device": "cpu", "state": open_device("cpu").machine.device}], {"cpu"}
    no_gpu = f"needs an NVIDIA GPU and driver; then, {install_hint(cuda_extra())}"
    try:
        for index in range(gpu_count()):
            machine = open_device(f"cuda:{index}").machine
            devices.append(
                {"device": f"cuda:{index}", "state": f"{machine.device}, {machine.arch}, driver {machine.driver}"}
            )
            usable.add("cuda")
    except InputError as error:
        no_gpu = str(error)
    if "cuda" not in usable:
        devices.append({"device": "cuda", "state": no_gpu})

    kernels = []
    for ref in select(["all"]):
        kernel = load(ref, "cuda" if "cuda" in usable else "cpu").traits
        ready = ", ".join(["ready", *(f"{name} {version}" for name, version in kernel.versions.items())])
        state = (kernel.missing or ready) if usable & set(kernel.devices) else no_gpu
        kernels.append(
            {"kernel": kernel.name, "group": kernel.group, "runs on": ", ".join(kernel.devices), "state": state}
        )
    sets = [{"set": name, "problems": len(load_problems([name]))} for name in shipped_sets()]
    for rows in (devices, kernels, sets):
        write_table(list(rows[0]), rows, sys.stdout)
        print()
    try:
        print(f"compiler: NVRTC {nvrtc_version()}")
    except CompileError as error:
        print(printable(f"compiler: {error}"))
    try:
        require_writable()
        print(printable(f"cache: {cache_dir()}"))
    except CompileError as error:
        print(printable(f"cache: {error}"))
