"""One built case, bound to the operands of its problem: run, checked and timed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from math import ceil, inf

from convprof.backends.device import Array, Launch, Replay
from convprof.check.checker import Checker, Finding, damaged
from convprof.check.inputs import Pattern, shows_every_fp32_bit, source
from convprof.check.operands import FINITE_BYTE, NAN_BYTE, Arena, Guarded, describe_write
from convprof.kernel.contract import Bound, Built, Choice, Kernel
from convprof.measure.messages import Step
from convprof.store.case import Status

# Events and the start of a graph add about 3 µs to a sample on an H100: under 1% of this.
_SAMPLE_US = 500.0
_MOST_CALLS = 512
_MOST_NODES = 16_000  # in a replay of several calls
_LEAST_NODE_US = 0.1  # far less than any launch adds to a graph's time, even beside others
_LONGEST_TURN_US = 200e3  # through the copies. A call that is so slow for its size gains nothing from a warm cache
QUICK_CALL_US = 1000.0  # a slower call is timed roughly from one run

# A fault that strikes at random in one call of ten gets through 60 calls less than twice in a thousand.
_REPEATED_CALLS = 60
_FEWEST_REPEATED_CALLS = 10
_REPEATS_BUDGET_US = {"cuda": 60e3, "cpu": 2e6}  # of the kernel's own time
_RUNNER_UP_BUDGET_US = {"cuda": 500.0, "cpu": 2e6}  # until a config turns out to be its kernel's fastest

_NEW_INPUT_TRIES = 6
_LAUNCH_OVERHEAD_US = 50.0  # of one call by the host's clock


@dataclass(frozen=True, slots=True)
class _Round:
    """Calls on one pattern, into outputs and a workspace that hold `byte`, or with None what the last round left."""

    pattern: Pattern
    byte: int | None
    replays: bool = False  # the replay that is timed; otherwise one plain call on each copy of the operands


# A replay's later turns overwrite the outputs of its first, so only plain calls show what each call did.
_SCREENING = (
    _Round(Pattern.SIGNS, NAN_BYTE),
    _Round(Pattern.WIDE, FINITE_BYTE, replays=True),
    _Round(Pattern.UNIFORM, NAN_BYTE, replays=True),
)
_OUTLIERS = (_Round(Pattern.OUTLIER_B, 0), _Round(Pattern.SIGNS, FINITE_BYTE), _Round(Pattern.OUTLIER_A, None))
_REPEATS = (
    _Round(Pattern.WIDE, NAN_BYTE),
    _Round(Pattern.SIGNS, NAN_BYTE),
    _Round(Pattern.WIDE, FINITE_BYTE),
    _Round(Pattern.SIGNS, FINITE_BYTE),
)


class Trial:
    """Makes its first call on the data that is in the arena. One over `hopeless_us` gets fewer calls."""

    def __init__(
        self,
        arena: Arena,
        kernel: Kernel,
        choice: Choice,
        built: Built,
        announce: Callable[[Step], None],
        hopeless_us: float = inf,
    ) -> None:
        self.kernel, self.choice, self.built = kernel, choice, built
        self._arena, self._device, self._announce = arena, arena.device, announce
        self._private_memory = self._device.private_memory()
        self._workspace = Guarded(self._device, built.workspace_bytes, 1)
        self._prepared = Guarded(self._device, built.prepared_bytes, arena.copies if built.prepared_bytes else 1)
        self._prepared_words: Array = None  # as `prepare` left them
        self._bounds: list[Bound] = []
        self._findings: list[tuple[Pattern, Finding]] = []
        self._repeated_calls = 0
        self._collect_us: list[float] = []
        self._replay_is_stale = False
        self._workspace.poison(NAN_BYTE)
        self._prepared.poison(NAN_BYTE)
        with self.running("making its first call"):
            self._bind(1)
            self._device.synchronize()
            self._bounds[0].launch(self._device.stream)  # outside any capture: it may compile now
            least_us = self._clock_us(lambda: None)  # the wait for the GPU, once all is compiled and queued
            self.replay = self._one_call = self._device.record([self._bounds[0].launch])
            self.launches = self.replay.launches()
            if least_us > 2 * hopeless_us + QUICK_CALL_US:
                self.rough_us = least_us
            elif self.replay.nodes * _LEAST_NODE_US > hopeless_us:  # its graph is not worth instantiating
                self.rough_us = self._clock_us(lambda: self._bounds[0].launch(self._device.stream))
            else:
                self.rough_us = self._rough_us(self.replay, min(hopeless_us, QUICK_CALL_US))

    @contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """The scope of everything that runs the kernel's code."""
        self._device.synchronize()
        self._announce(Step(doing, self.kernel.traits.name, self.choice, apart=len(self._findings) >= len(_SCREENING)))
        with self._private_memory():
            yield
        self._device.synchronize()
        self._announce(Step("checking", self.kernel.traits.name, self.choice, cases=0))

    def capture(self) -> None:
        """Record the replay that is checked and timed: whole turns through the copies of the operands."""
        copies, most_calls = self._arena.copies, min(_MOST_CALLS, _MOST_NODES // (self._one_call.nodes or 1))
        if copies * self.rough_us > _LONGEST_TURN_US or copies > most_calls:
            copies = max(1, min(copies, 2, most_calls))
        turns = max(1, min(ceil(_SAMPLE_US / self.rough_us / copies), most_calls // copies))
        if copies * turns > len(self.replay.calls) == 1:
            with self.running("being captured"):
                self._bind(copies)
                self.replay = self._device.record([bound.launch for bound in self._bounds] * turns)
                if self.rough_us < QUICK_CALL_US:
                    self.rough_us = self._rough_us(self.replay)

    @property
    def is_cold(self) -> bool:
        return self._arena.is_cold(len(self._bounds))

    def confirmed_us(self, slow_us: float) -> float:
        """The rough time. One over `slow_us` is taken again, as a single call can be held up by chance."""
        if self.rough_us > slow_us:
            with self.running("being timed"):
                self.rough_us = min(self.rough_us, self._rough_us(self.replay))
        return self.rough_us

    def screen(self, checker: Checker) -> Finding:
        """The first part of `check`, which finds most faults."""
        if not self._findings:
            self._play(checker, _SCREENING)
        return self._verdict()

    def check(self, checker: Checker) -> Finding:
        """An imprecise kernel is checked to the end, as it may also be wrong."""
        if self.screen(checker).status is not Status.WRONG:
            self._play(checker, _OUTLIERS)
            self._repeated_calls = len(_OUTLIERS) * len(self._bounds)
        if self._verdict().status is not Status.WRONG:
            self._repeat(checker, self._turns_left(_RUNNER_UP_BUDGET_US) or 1)
        return self._verdict()

    def check_further(self, checker: Checker) -> Finding:
        """More of the repeated calls of `check`, for a config whose result will be used."""
        if turns := self._turns_left(_REPEATS_BUDGET_US):
            self._play(checker, _REPEATS[-1:])
            if self._verdict().status is Status.OK:
                self._repeat(checker, turns)
        return self._verdict()

    def prepare_for_timing(self) -> float | None:
        """Prepare the filters now in the arena, whose other inputs are hidden, and give the time of preparing one."""
        self._refresh_replay()
        calls: list[Launch] = [bound.prepare for bound in self._bounds if bound.prepare]
        prepare_us = None
        if calls:
            with self.running("preparing"):
                prepare_us = self._rough_us(self._device.record(calls))
        self._prepared_words = self._prepared.words.copy()
        return prepare_us

    def last_sample(self, checker: Checker) -> tuple[float, Finding]:
        """Time the replay once more, in the state that its other samples left, and judge what these calls wrote."""
        self._arena.load(Pattern.UNIFORM)
        with self.running("being timed"):
            if self.replay.timer == "graph" and self.rough_us < QUICK_CALL_US:
                self.replay()  # the GPU is busy with this while the rest is queued
            self._arena.poison(Pattern.UNIFORM)
            (time_us,) = self._device.time_us([self.replay], lead=None)
        return time_us, self._judge(checker, Pattern.UNIFORM)

    def time_on_new_inputs(self, time_us: float) -> float | None:
        """How long a call takes on inputs that the kernel has not seen, if `time_us` holds only for those it has."""
        self._arena.load(Pattern.UNIFORM)
        times_us = []
        for attempt in range(_NEW_INPUT_TRIES):
            self._arena.alter()
            self._arena.poison(Pattern.UNIFORM)
            times_us.append(new_us := self._one_call_us())
            if new_us < 2 * time_us + _LAUNCH_OVERHEAD_US:
                return None
            if new_us < 1.5 * max(self._one_call_us() for _ in range(1 + attempt % 2)):
                return None
        return min(times_us)

    def collect_warnings(self, time_us: float) -> tuple[str, ...]:
        """`collect` cannot read the inputs, but it can read a copy of them that the launch made."""
        collect_us = min(self._collect_us, default=0.0)
        if collect_us < 2 * (time_us + _LAUNCH_OVERHEAD_US):
            return ()
        return (
            "its collect, which is not timed, takes longer than its launch; if it computes, move that to the launch",
        )

    def _one_call_us(self) -> float:
        """By the device's timer, as the host's clock also counts the wait for a GPU that other processes use."""
        with self.running("being timed on new inputs"):
            return self._device.time_us([self._one_call], lead=None)[0]

    def _clock_us(self, work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        self._device.synchronize()
        return (time.perf_counter() - began) * 1e6

    def _play(self, checker: Checker, rounds: tuple[_Round, ...]) -> None:
        """Rounds in a row, with `prepare` only where the filters change."""
        filters = None
        for each in rounds:
            before, filters = filters, [source(each.pattern, operand) for operand in self._arena.constants]
            finding = (self._prepare(each.pattern) if filters != before else None) or self._launch(checker, each)
            if finding.has_nan and each.byte == NAN_BYTE:
                finding = self._without_nan(checker, each) or finding
            self._findings.append((each.pattern, finding))
            if finding.status is Status.WRONG:
                return

    def _without_nan(self, checker: Checker, each: _Round) -> Finding | None:
        """NaN stays in an output that is added to, as in one that is not written. Finite values tell the two apart."""
        finding = self._launch(checker, replace(each, byte=FINITE_BYTE))
        if finding.status is not Status.WRONG or finding.is_unwritten:
            return None
        held = "its output or its workspace" if self.built.workspace_bytes else "its output"
        cause = "" if finding.has_nan else f"; its answer depends on what {held} held before the call"
        return replace(finding, reason=f"{finding.reason}{cause}")

    def _turns_left(self, budget_us: dict[str, float]) -> int:
        affordable = int(budget_us[self._device.target.kind] / self.rough_us)
        calls = max(_FEWEST_REPEATED_CALLS, min(_REPEATED_CALLS, affordable))
        return max(0, ceil((calls - self._repeated_calls) / len(self._bounds)))

    def _repeat(self, checker: Checker, turns: int) -> None:
        """Many calls on alternating inputs, which follow the last round with no `prepare`."""
        imprecise = {pattern for pattern, finding in self._findings if finding.status is not Status.OK}
        self._repeated_calls += turns * len(self._bounds)
        rounds = [each for each in _REPEATS if each.pattern not in imprecise]
        for turn, each in enumerate(islice(cycle(rounds), turns), 1):
            finding = self._launch(checker, each, is_repeat=True, looks_for_damage=turn == turns)
            if finding.status is not Status.OK:
                reason = f"right at first, but not in every call: {finding.reason}"
                self._findings.append((each.pattern, replace(finding, reason=reason)))
                return

    def _prepare(self, pattern: Pattern) -> Finding | None:
        """Load the filters and prepare them, with nothing else to read."""
        arena = self._arena
        arena.load(pattern, arena.constants)
        self._prepared.poison(NAN_BYTE)
        if any(bound.prepare for bound in self._bounds):
            arena.hide(arena.variables)
            arena.out.fill(NAN_BYTE)
            self._workspace.poison(NAN_BYTE)
            with self.running("preparing"):
                self._call_prepare(self._bounds)
            damage = arena.input_damage() or self._stray_scratch()
            if not damage and arena.out.first_change(NAN_BYTE) is not None:
                damage = f"wrote to its output {arena.names['out']}"
            if damage:
                return Finding(Status.WRONG, f"{damage}, in prepare")
        self._prepared_words = self._prepared.words.copy()
        return None

    def _launch(
        self, checker: Checker, each: _Round, is_repeat: bool = False, looks_for_damage: bool = True
    ) -> Finding:
        self._arena.load(each.pattern, None if self._collects else self._arena.variables)
        if each.byte is not None:
            self._arena.poison(each.pattern, each.byte)
            if self.built.workspace_bytes:
                self._workspace.poison(each.byte)
        if each.replays:
            self._refresh_replay()
        with self.running("running"):
            if each.replays:
                self.replay()
            else:
                for bound in self._bounds:
                    bound.launch(self._device.stream)
                # A plain call may leave its result in a new place, and `collect` then no longer looks at the graph's.
                self._replay_is_stale = self._collects
        finding = self._judge(checker, each.pattern, is_repeat, looks_for_damage)
        if each.replays and self.replay.is_empty:
            return damaged("put no work on the current stream (another one?)", finding)
        return finding

    def _judge(
        self, checker: Checker, pattern: Pattern, is_repeat: bool = False, looks_for_damage: bool = True
    ) -> Finding:
        damage = self._damage() if looks_for_damage else None
        if self._collects:
            self._arena.hide()
            with self.running("collecting its result"):
                self._collect_us.append(self._clock_us(self._call_collect) / len(self._bounds))
            damage = damage or (self._damage() if looks_for_damage else None)
        self._arena.repeat_output(len(self._bounds))
        finding = checker.judge(pattern, passed_before=is_repeat)
        return checker.with_operands(pattern, damaged(damage, finding) if damage else finding)

    def _damage(self) -> str | None:
        if damage := self._arena.input_damage():
            return damage
        if (offset := self._prepared.first_change(self._prepared_words)) is not None:
            return f"{describe_write(offset, self._prepared, 'its prepared buffer')}, which only prepare may write"
        return self._stray_write("its workspace", self._workspace)

    def _stray_scratch(self) -> str | None:
        workspace = self._stray_write("its workspace", self._workspace)
        return workspace or self._stray_write("its prepared buffer", self._prepared)

    @staticmethod
    def _stray_write(name: str, buffer: Guarded) -> str | None:
        offset = buffer.first_stray_write()
        return None if offset is None else describe_write(offset, buffer, name)

    def _verdict(self) -> Finding:
        """The first wrong answer, else the most telling imprecise one, else the figures of the uniform data."""
        failures = [(pattern, finding) for pattern, finding in self._findings if finding.status is not Status.OK]
        if not failures:
            return next(finding for pattern, finding in self._findings if pattern is Pattern.UNIFORM)
        _, worst = min(failures, key=lambda each: (each[1].status is not Status.WRONG, not each[1].drops_bits))
        keeps_bits = not worst.drops_bits and any(pattern is Pattern.OUTLIER_A for pattern, _ in self._findings)
        if worst.status is Status.IMPRECISE and keeps_bits and shows_every_fp32_bit(self._arena.problem):
            cause = "it does not round its inputs, so the likely cause is a Winograd or FFT transform"
            return replace(worst, reason=f"{worst.reason}; {cause}")
        return worst

    @property
    def _collects(self) -> bool:
        return any(bound.collect for bound in self._bounds)

    def _refresh_replay(self) -> None:
        if self._replay_is_stale:
            with self.running("being captured"):
                self.replay = self._device.record(self.replay.calls)
            self._replay_is_stale = False

    def _bind(self, copies: int) -> None:
        first = len(self._bounds)
        for copy in range(first, copies):
            prepared = self._prepared.address(copy if self.built.prepared_bytes else 0)
            operands = self._arena.operands(copy, self._workspace.address(0), prepared)
            self._bounds.append(self.kernel.bind(self.built, operands))
        self._call_prepare(self._bounds[first:])

    def _call_prepare(self, bounds: list[Bound]) -> None:
        for bound in bounds:
            if bound.prepare:
                bound.prepare(self._device.stream)

    def _call_collect(self) -> None:
        for bound in self._bounds:
            if bound.collect:
                bound.collect()

    def _rough_us(self, replay: Replay, slow_us: float = QUICK_CALL_US) -> float:
        times = self._device.time_us([replay], lead=None)
        if times[0] < slow_us:
            times = self._device.time_us([replay] * 2, lead=replay if times[0] < _SAMPLE_US / 2 else None)
        return max(min(times) / len(replay.calls), 0.01)
