"""One built case, bound to the operands of its problem: run, checked and timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil

from convprof.check.arena import Arena, describe_write
from convprof.check.buffers import NAN_BYTE, Guarded
from convprof.check.checker import Checker, Finding
from convprof.check.inputs import Pattern, patterns
from convprof.devices.device import Launch, Replay
from convprof.kernel.choice import Choice
from convprof.kernel.contract import Bound, Built, Kernel
from convprof.measure.messages import Step
from convprof.results.case import Status

# Events and the start of a graph add about 3 µs to a sample on an H100: under 1% of this.
_SAMPLE_US = 500.0
_MOST_CALLS = 512
_QUICK_CALL_US = 1000.0  # a slower call is timed roughly from one run


class Trial:
    """Makes its first call on the data that is in the arena."""

    def __init__(
        self, arena: Arena, kernel: Kernel, choice: Choice, built: Built, announce: Callable[[Step], None]
    ) -> None:
        self.kernel, self.choice, self.built = kernel, choice, built
        self._arena, self._device, self._announce = arena, arena.device, announce
        self._private_memory = self._device.private_memory()
        self._workspace = Guarded(self._device, built.workspace_bytes, 1)
        self._prepared = Guarded(self._device, built.prepared_bytes, arena.copies if built.prepared_bytes else 1)
        self._bounds: list[Bound] = []
        self._poison_scratch()
        with self.running("making its first call"):
            self._bind(1)
            self.replay = self._device.record([self._bounds[0].launch])
            self.launches = self.replay.launches()
            self.rough_us = self._rough_us(self.replay)

    @contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """The scope of everything that runs the kernel's code."""
        self._device.synchronize()
        self._announce(Step(doing, self.kernel.traits.name, self.choice))
        with self._private_memory():
            yield
        self._device.synchronize()
        self._announce(Step("checking", self.kernel.traits.name, self.choice, cases=0))

    def capture(self) -> None:
        """Record the replay that is checked and timed: whole turns through the copies of the operands."""
        copies = self._arena.copies
        turns = max(1, min(ceil(_SAMPLE_US / self.rough_us / copies), _MOST_CALLS // copies))
        if copies * turns > 1:
            with self.running("being captured"):
                self._bind(copies)
                self.replay = self._device.record([bound.launch for bound in self._bounds] * turns)
                if self.rough_us < _QUICK_CALL_US:
                    self.rough_us = self._rough_us(self.replay)

    def check(self, checker: Checker) -> Finding:
        if self.built.workspace_bytes and len(self.replay.calls) > len(self._bounds):
            # Only the first call meets a poisoned workspace, and the replay's later turns overwrite its output.
            one_turn = Replay([bound.launch for bound in self._bounds], self._device.stream, self.replay.timer)
            if (finding := self.check_on(Pattern.SIGNS, checker, one_turn)).status is not Status.OK:
                return finding
        for pattern in patterns(self._arena.problem):
            if (finding := self.check_on(pattern, checker)).status is not Status.OK:
                break
        return finding

    def check_on(self, pattern: Pattern, checker: Checker, replay: Replay | None = None) -> Finding:
        self._arena.load(pattern)
        self._poison_scratch()
        with self.running("running"):
            self._prepare(self._bounds)
            (replay or self.replay)()
            for bound in self._bounds:
                if bound.collect:
                    bound.collect()
        finding = checker.judge(pattern)
        for name, buffer in (("its workspace", self._workspace), ("its prepared buffer", self._prepared)):
            if (offset := buffer.first_stray_write()) is not None:
                return Finding(Status.WRONG, describe_write(offset, buffer, name))
        if self.replay.is_empty:
            return Finding(Status.WRONG, f"put no work on the current stream (another one?); {finding.reason}")
        return finding

    def prepare(self) -> float | None:
        """Prepare every copy of the filters now in the arena, and give the time of preparing one."""
        calls: list[Launch] = [bound.prepare for bound in self._bounds if bound.prepare]
        if not calls:
            return None
        with self.running("preparing"):
            return self._rough_us(self._device.record(calls))

    def _bind(self, copies: int) -> None:
        first = len(self._bounds)
        for copy in range(first, copies):
            prepared = self._prepared.address(copy if self.built.prepared_bytes else 0)
            operands = self._arena.operands(copy, self._workspace.address(0), prepared)
            self._bounds.append(self.kernel.bind(self.built, operands))
        self._prepare(self._bounds[first:])
        if not first:
            self._bounds[0].launch(self._device.stream)  # outside any capture: it may compile now
            self._device.synchronize()

    def _prepare(self, bounds: list[Bound]) -> None:
        for bound in bounds:
            if bound.prepare:
                bound.prepare(self._device.stream)

    def _poison_scratch(self) -> None:
        self._workspace.poison(NAN_BYTE)
        self._prepared.poison(NAN_BYTE)

    def _rough_us(self, replay: Replay) -> float:
        times = self._device.time_us([replay], lead=None)
        if times[0] < _QUICK_CALL_US:
            times = self._device.time_us([replay] * 2, lead=replay if times[0] < _SAMPLE_US / 2 else None)
        return max(min(times) / len(replay.calls), 0.01)
