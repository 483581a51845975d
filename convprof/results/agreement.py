"""Whether one header can speak for the cases of two: for resuming, merging, and running on several devices."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from convprof.results.header import Header, Machine, Settings


def machine_changes(old: Machine, new: Machine) -> list[str]:
    libraries = [(name, version, new.libraries.get(name, version)) for name, version in old.libraries.items()]
    return _changes([("device", old.device, new.device), ("driver", old.driver, new.driver), *libraries])


def setting_changes(old: Header, new: Header) -> list[str]:
    """Of the options, and of the sources of the kernels that both have."""
    names = [each.name for each in fields(Settings)]
    changes = _changes((name, getattr(old.settings, name), getattr(new.settings, name)) for name in names)
    hashes = {kernel.name: kernel.source_hash for kernel in old.kernels}
    changed = [kernel.name for kernel in new.kernels if hashes.get(kernel.name) not in (None, kernel.source_hash)]
    return changes + [f"the source of kernel {name} has changed" for name in changed]


def joined(headers: Sequence[Header]) -> Header:
    """The first, with every device model, library and kernel of them all."""
    machines: dict[str, Machine] = {}
    for machine in (machine for header in headers for machine in header.machines):
        known = machines.get(machine.device, machine)
        machines[machine.device] = replace(known, libraries={**machine.libraries, **known.libraries})
    kernels = {kernel.name: kernel for header in headers for kernel in header.kernels}
    first, *others = machines.values()
    return replace(headers[0], machine=first, other_machines=tuple(others), kernels=tuple(kernels.values()))


def _changes(facts: Iterable[tuple[str, object, object]]) -> list[str]:
    return [f"{name} was {before}, and is now {after}" for name, before, after in facts if before != after]
