"""The worker's side of one job: build each case, check it alone, keep the fastest few, and time those together."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import groupby
from math import inf
from statistics import median
from typing import Any

from convprof.analysis.best import NOT_TIMED
from convprof.analysis.rates import why_unreachable
from convprof.backends.device import Device
from convprof.check.bounds import unfused_loses_bits
from convprof.check.checker import Checker, Finding
from convprof.check.inputs import Pattern
from convprof.check.operands import Arena, copies_for_cold_cache
from convprof.kernel.contract import Built, Choice, Kernel, choose, require_workspace_within
from convprof.measure import timer
from convprof.measure.messages import Answer, Dump, Job, Offered, Recorder, Step, classify, error_text
from convprof.measure.search_memory import SearchMemory
from convprof.measure.trial import QUICK_CALL_US, Trial
from convprof.store.case import Conditions, LaunchInfo, Status, config_key
from convprof.store.roofline import floor, least_plausible_us

_FINALISTS = 3  # of each kernel, beside its default
_BEATEN_FACTOR = 2.0  # a peer's config this much slower than its best is not kept
_OUTRUN_FACTOR = 1.5  # nor is one whose single call is this much slower than the last finalist
_MARGIN_US = 5.0  # a single call's launch
_FIRST_REPLAY_US = 50.0  # what a graph's first replay may take more than its later ones
_CLOSE_FACTOR = 1.03  # a config whose rough time is this close to its kernel's best might be the faster one
_NOISY_CLOSE_FACTOR = 1.15  # the same where a rough time is of one call, or the GPU was throttled
_HOPELESS_FACTOR = 10.0  # a kernel this far behind the best of its kind, peers or not, is dropped
_STILL_HOPELESS_FACTOR = 5.0  # if the leader's true time leaves it less far behind, it is timed after all
_CHEAP_CALL_US = {"cuda": 500.0, "cpu": 20e3}  # dropping a kernel that is faster than this would save little


_Cases = list[tuple[Choice, Built]]


@cache
def _threads(_purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


class DeviceLost(Exception):
    """A fault has left the device unusable in this process."""


@dataclass(slots=True)
class _Candidate:
    """A config in the search. Only those in the lead keep their trial, which holds device memory."""

    choice: Choice
    built: Built
    rough_us: float
    launches: tuple[LaunchInfo, ...] = ()
    trial: Trial | None = None


def _cutoff_us(ranked: list[_Candidate]) -> float:
    """The time of a single call beyond which a peer's config cannot become a finalist."""
    limits_us = [_BEATEN_FACTOR * each.rough_us + _MARGIN_US for each in ranked[:1]]
    limits_us += [_OUTRUN_FACTOR * each.rough_us for each in ranked[_FINALISTS - 1 : _FINALISTS]]
    return min(limits_us, default=inf) + _MARGIN_US


def _by_point(cases: _Cases) -> list[_Cases]:
    return [list(rivals) for _, rivals in groupby(cases, key=lambda case: case[0].point)]


class Search:
    def __init__(
        self, device: Device, kernels: Mapping[str, Kernel], job: Job, send: Callable[[Step | Answer], None]
    ) -> None:
        self._device, self._job, self._send = device, job, send
        self._kernels = [kernels[name] for name in job.kernels]
        self._problem, self._settings = job.problem.lowered(), job.settings
        self._recorder = Recorder(job, device.machine)
        self._fastest_us: dict[tuple[str, tuple[int, ...]], float] = {}  # of what is ok, by kernel and point
        self._leaders: dict[bool, tuple[float, str]] = {}  # the best time and its kernel, of peers and of the others
        self._checkers: dict[bool, Checker] = {}
        self._memories: dict[str, SearchMemory] = {}  # of the kernels whose search is remembered

    def run(self) -> None:
        if self._job.lists:
            for kernel in self._kernels:
                if choices := self._choices(kernel):
                    self._send(Offered(kernel.traits.name, tuple(choices)))
            return
        # Those that cannot be dropped and the likely winners come first, so that the others have a time to meet.
        in_order = sorted(self._kernels, key=lambda kernel: (kernel.traits.by_group, -kernel.priority))
        behind: list[tuple[Kernel, _Cases, float]] = []
        finalists: list[Trial] = []
        for kernel, cases in self._build(in_order, self._promising):
            if rough_us := self._hopeless_time(kernel, cases, finalists):
                behind.append((kernel, cases, rough_us))
            else:
                finalists += self._select(kernel, cases)
        self._time(finalists)
        # A kernel that set the pace may have failed since.
        for kernel, cases, rough_us in behind:
            best_us, leader = self._leaders.get(kernel.traits.peer, (inf, ""))
            if rough_us > _STILL_HOPELESS_FACTOR * best_us:
                reason = f"{NOT_TIMED}about {rough_us / best_us:.0f}x the time of {leader}, and not checked either"
                self._report(kernel, None, Status.PRUNED, reason, search_us=round(rough_us, 3))
            else:
                self._time(self._select(kernel, cases))

    @cached_property
    def _arena(self) -> Arena:
        l2_bytes = self._device.machine.l2_bytes
        rotate = self._settings.cache == "cold" and not self._settings.check_only
        copies = copies_for_cold_cache(self._problem, l2_bytes) if rotate else 1
        return Arena(self._device, self._problem, self._settings.seed, copies)

    def _checker(self, kernel: Kernel) -> Checker:
        """A checker remembers the outputs that passed, so the two bounds cannot share one."""
        unfused = kernel.traits.unfused and unfused_loses_bits(self._problem)
        if unfused not in self._checkers:
            self._checkers[unfused] = Checker(self._arena, bool(self._job.dump), unfused)
        return self._checkers[unfused]

    def _report(self, kernel: Kernel, choice: Choice | None, status: Status, *texts: str | None, **more: Any) -> None:
        self._send(self._recorder.case(kernel.traits, choice, status, *texts, **more))

    @contextmanager
    def _blaming(self, kernel: Kernel, choice: Choice | None, otherwise: Status) -> Iterator[None]:
        """An error in this scope ends one case."""
        try:
            yield
        except (Exception, SystemExit) as error:
            try:
                self._device.synchronize()
            except Exception as fault:
                raise DeviceLost(str(fault)) from error
            self._report(kernel, choice, *classify(error, otherwise))
            traceback.clear_frames(error.__traceback__)  # they hold device memory

    def _choices(self, kernel: Kernel, shared: bool = False) -> list[Choice]:
        name, recorded = kernel.traits.name, self._job.recorded
        if self._job.frozen is not None:
            offered: list[Choice] | str = list(self._job.frozen[name])
        elif (name, config_key({})) in recorded:
            return []
        else:
            self._send(Step("choosing configs", name, shared=shared))
            offered = []
            with self._blaming(kernel, None, Status.CRASHED):
                offered = choose(kernel, self._problem, self._device.target, self._settings.tune, self._settings.pinned)
        if isinstance(offered, str):
            self._report(kernel, None, Status.UNSUPPORTED, offered)
            return []
        return [choice for choice in offered if (name, config_key(choice.config)) not in recorded]

    def _promising(self, kernel: Kernel, shared: bool) -> list[Choice]:
        """Its choices, less those that an earlier search found clearly slower."""
        name = kernel.traits.name
        is_begun = any(each == name for each, _ in self._job.recorded)
        if is_begun or not (self._is_quick and self._takes_shortcuts(kernel)):
            return self._choices(kernel, shared)
        memory = SearchMemory(self._device.machine, kernel.traits, self._job)
        memory.offered = memory.offered or self._choices(kernel, shared)
        if len({choice.point for choice in memory.offered}) == 1:
            self._memories[name] = memory
        return [choice for choice in memory.offered if not memory.skips(choice)]

    def _build(
        self, kernels: list[Kernel], choices: Callable[[Kernel, bool], list[Choice]]
    ) -> list[tuple[Kernel, _Cases]]:
        """The compilers and the references work side by side while the libraries plan, unless a fault is hunted."""
        if len(kernels) > 1 and any(kernel.is_isolated for kernel in kernels):
            return [each for kernel in kernels for each in self._build([kernel], choices)]
        results: dict[str, list[tuple[Choice, Callable[[], Built]]]] = {}
        compiling, references = 0, list[Future[None]]()
        for kernel in sorted(kernels, key=lambda kernel: kernel.traits.builds_on_device):
            results[kernel.traits.name] = []
            for choice in choices(kernel, compiling > 0):
                call = partial(kernel.build, self._problem, choice.config, self._device.target)
                in_turn = self._job.alone or kernel.traits.builds_on_device
                results[kernel.traits.name].append(
                    (choice, call if in_turn else _threads("builds").submit(call).result)
                )
                compiling += not in_turn
                references = references or self._start_references(kernel)
        built_cases: list[tuple[Kernel, _Cases]] = [(kernel, []) for kernel in kernels]
        is_shared = compiling > 0 and sum(map(len, results.values())) > 1
        for kernel, cases in built_cases:
            for choice, result in results[kernel.traits.name]:
                self._send(Step("building", kernel.traits.name, choice, shared=is_shared))
                with self._blaming(kernel, choice, Status.BUILD_FAILED):
                    built = result()
                    require_workspace_within(built, self._job.most_workspace_bytes)
                    cases.append((choice, built))
        if references:
            self._send(Step("making inputs", cases=0))
            wait(references)
        return built_cases

    def _start_references(self, kernel: Kernel) -> list[Future[None]]:
        """Only on a GPU, where CuPy spends seconds compiling the functions of a first check."""

        def compute(warm_up: Callable[[], object]) -> None:
            with suppress(Exception):  # the check meets the same error, and knows which case it ends
                self._device.enter_thread()
                warm_up()

        is_wanted = self._job.check and not (self._job.alone or self._job.probe or kernel.is_isolated)
        if is_wanted and self._device.target.kind == "cuda":
            with suppress(MemoryError):
                return [_threads("references").submit(compute, each) for each in self._checker(kernel).warm_ups()]
        return []

    @property
    def _is_quick(self) -> bool:
        return self._settings.tune != "full" and not self._settings.check_only and self._job.frozen is None

    def _hopeless_time(self, kernel: Kernel, cases: _Cases, leaders: list[Trial]) -> float | None:
        """The kernel's rough time, if that is too far behind to be worth measuring. A case that fails leaves `cases`.

        A peer's first choice can be far from its best, so all its configs must be that slow.
        """
        traits, times_us = kernel.traits, []
        best_us = min((each.rough_us for each in leaders if each.kernel.traits.peer == traits.peer), default=inf)
        is_wanted = not traits.by_group or any(choice.point for choice, _ in cases)
        if is_wanted or best_us == inf or not (self._job.takes_shortcuts and self._is_quick):
            return None
        cutoff_us = max(_HOPELESS_FACTOR * best_us, _CHEAP_CALL_US[self._device.target.kind])
        for case in cases[: None if traits.peer else 1]:
            rough_us = None
            with self._blaming(kernel, case[0], Status.CRASHED):
                rough_us = self._start(kernel, *case).confirmed_us(cutoff_us)
            if rough_us is None:
                cases.remove(case)
            elif rough_us <= cutoff_us:
                return None
            else:
                times_us.append(rough_us)
        return min(times_us, default=None)

    def _select(self, kernel: Kernel, cases: _Cases) -> list[Trial]:
        """The trials to be timed: all that pass, or of those that are searched the default and the fastest few.

        A full search too only searches a kernel's further configs, as their workspaces would not fit all at once.
        """
        if not self._is_quick:
            searches = not self._settings.check_only and self._job.frozen is None
            further = [case for case in cases if searches and case[0].is_further]
            trials = [self._admit(kernel, *case) for case in cases if not (searches and case[0].is_further)]
            return [
                *filter(None, trials),
                *(each for rivals in _by_point(further) for each in self._search(kernel, rivals)[0]),
            ]
        if memory := self._memories.get(kernel.traits.name):
            return self._search_with_memory(kernel, cases, memory)
        return [trial for rivals in _by_point(cases) for trial in self._search(kernel, rivals)[0]]

    def _takes_shortcuts(self, kernel: Kernel) -> bool:
        """A kernel that was named is likely being worked on, so its configs are always run."""
        return self._job.takes_shortcuts and (kernel.traits.peer or kernel.traits.by_group)

    def _search_with_memory(self, kernel: Kernel, cases: _Cases, memory: SearchMemory) -> list[Trial]:
        finalists, slower_us = self._search(kernel, cases)
        best_us = min((trial.rough_us for trial in finalists), default=inf)
        skipped = [
            (choice, memory.slower_us[config_key(choice.config)]) for choice in memory.offered if memory.skips(choice)
        ]
        if any(rough_us <= best_us for _, rough_us in skipped):
            memory.forget()  # what beat them then has failed now, or is slower
            ((_, others),) = self._build([kernel], lambda *_: [choice for choice, _ in skipped])
            return finalists + self._search(kernel, others)[0]
        for choice, rough_us in skipped:
            self._prune(kernel, _Candidate(choice, Built(), rough_us), best_us, "an earlier")
        if slower_us and not (self._device.conditions() or Conditions()).other_processes:
            memory.keep({**memory.slower_us, **slower_us})
        return finalists

    def _search(self, kernel: Kernel, cases: _Cases) -> tuple[list[Trial], dict[str, float]]:
        """The finalists, and the rough times of the configs that were clearly slower, by their keys."""
        finalists: list[Trial] = []
        slower_us = {}
        ranked = self._rank(kernel, cases)
        is_disturbed = len(ranked) > 1 and timer.is_disturbed(self._device.conditions())
        for each in ranked:
            best_us = min((trial.rough_us for trial in finalists), default=each.rough_us)
            is_noisy = is_disturbed or each.rough_us >= QUICK_CALL_US
            is_slower = each.rough_us > best_us * (_NOISY_CLOSE_FACTOR if is_noisy else _CLOSE_FACTOR)
            is_beaten = kernel.traits.peer and each.rough_us > _BEATEN_FACTOR * best_us + _MARGIN_US
            is_beaten = is_beaten or (is_slower and self._takes_shortcuts(kernel))
            trial, each.trial = each.trial, None
            if each.choice.default or not (is_beaten or len(finalists) >= _FINALISTS):
                finalists += filter(None, [self._admit(kernel, each.choice, each.built, trial)])
                continue
            self._prune(kernel, each, best_us, "the")
            if is_slower:
                slower_us[config_key(each.choice.config)] = each.rough_us
        return finalists, slower_us

    def _prune(self, kernel: Kernel, candidate: _Candidate, best_us: float, which: str) -> None:
        reason = f"{candidate.rough_us / best_us:.2f}x the time of a faster config in {which} search"
        self._finish(kernel, candidate, Finding(Status.PRUNED, reason), search_us=round(candidate.rough_us, 3))

    def _rank(self, kernel: Kernel, cases: _Cases) -> list[_Candidate]:
        """By rough time. A peer offers dozens of configs, so none of them is checked before it is a finalist."""
        ranked: list[_Candidate] = []
        for choice, built in cases:
            with self._blaming(kernel, choice, Status.CRASHED):
                cutoff_us = _cutoff_us(ranked) if kernel.traits.peer else inf
                trial = self._start(kernel, choice, built, cutoff_us)
                if not kernel.traits.peer or trial.rough_us <= min(cutoff_us, QUICK_CALL_US):
                    trial.capture()
                is_screened = self._job.check and not kernel.traits.peer
                if is_screened and trial.screen(self._checker(kernel)).status is not Status.OK:
                    self._finish(kernel, trial, trial.check(self._checker(kernel)))
                else:
                    ranked.append(_Candidate(choice, built, trial.rough_us, trial.launches, trial))
                del trial
            ranked.sort(key=lambda each: each.rough_us)
            for slow in ranked[_FINALISTS:]:
                slow.trial = slow.trial if slow.choice.default else None
        return ranked

    def _start(self, kernel: Kernel, choice: Choice, built: Built, cutoff_us: float = inf) -> Trial:
        self._send(Step("making inputs", kernel.traits.name, choice, cases=0))
        if cutoff_us == inf:  # otherwise nothing was checked since the data was loaded
            self._arena.load(Pattern.UNIFORM)
            self._arena.poison(Pattern.UNIFORM)
        return Trial(self._arena, kernel, choice, built, self._send, cutoff_us + _FIRST_REPLAY_US)

    def _admit(self, kernel: Kernel, choice: Choice, built: Built, trial: Trial | None = None) -> Trial | None:
        """The trial, if it passes the whole check and is to be timed. Otherwise its case is reported."""
        with self._blaming(kernel, choice, Status.CRASHED):
            self._send(Step("checking", kernel.traits.name, choice, cases=0))
            trial = trial or self._start(kernel, choice, built)
            trial.capture()
            check = trial.screen if self._job.screens else trial.check
            finding = check(self._checker(kernel)) if self._job.check else Finding(Status.OK)
            if finding.status is Status.OK:
                if not self._settings.check_only:
                    return trial
                finding = finding if self._job.screens else trial.check_further(self._checker(kernel))
            self._finish(kernel, trial, finding)
        return None

    def _finish(self, kernel: Kernel, of: Trial | _Candidate, finding: Finding, **measured: Any) -> None:
        if finding.operands:
            self._send(Dump(finding.operands))
        self._report(
            kernel,
            of.choice,
            finding.status,
            finding.reason,
            error_share=finding.error_share,
            relative_error=finding.relative_error,
            error_bias=finding.error_bias,
            warnings=finding.warnings,
            workspace_bytes=of.built.workspace_bytes,
            binaries=tuple(binary.key for binary in of.built.binaries),
            launches=of.launches,
            **measured,
        )

    def _prepare(self, trials: list[Trial]) -> list[float | None]:
        """Leaves the arena ready for timing."""
        self._arena.load(Pattern.UNIFORM, self._arena.constants)
        self._arena.hide(self._arena.variables)
        self._arena.poison(Pattern.UNIFORM)
        prepare_us = [trial.prepare_for_timing() for trial in trials]
        self._arena.load(Pattern.UNIFORM)
        return prepare_us

    def _time(self, trials: list[Trial]) -> None:
        if self._settings.sustained or self._job.alone:
            for trial in sorted(trials, key=self._place):
                self._time_alone(trial)
        elif trials:
            self._time_together(trials)

    def _place(self, trial: Trial) -> int:
        return self._job.kernels.index(trial.kernel.traits.name)

    def _time_alone(self, trial: Trial) -> None:
        with self._blaming(trial.kernel, trial.choice, Status.CRASHED):
            (prepare_us,) = self._prepare([trial])
            with trial.running("being timed"):
                if self._settings.sustained:
                    timing = timer.sustained(self._device, trial.replay, trial.rough_us)
                else:
                    (timing,) = timer.interleaved(self._device, [trial.replay], [trial.rough_us])
            self._conclude(trial, timing, prepare_us)

    def _time_together(self, trials: list[Trial]) -> None:
        try:
            prepare_us = self._prepare(trials)
            self._send(Step("timing", cases=len(trials), shared=True))
            timings = timer.interleaved(
                self._device, [trial.replay for trial in trials], [trial.rough_us for trial in trials]
            )
        except (Exception, SystemExit) as error:
            self._send(Step("timing", shared=True))
            raise DeviceLost(error_text(error)) from error
        timed = zip(trials, timings, prepare_us, strict=True)
        for trial, timing, prepared_us in sorted(
            timed, key=lambda each: (self._place(each[0]), median(each[1].samples_us))
        ):
            with self._blaming(trial.kernel, trial.choice, Status.CRASHED):
                self._conclude(trial, timing, prepared_us)

    def _conclude(self, trial: Trial, timing: timer.Timing, prepare_us: float | None) -> None:
        self._send(Step("checking", trial.kernel.traits.name, trial.choice, cases=0))
        last_us, finding = trial.last_sample(self._checker(trial.kernel))
        timing, cache = timing.ending_in(last_us, trial.replay), "cold" if trial.is_cold else "warm"
        name, time_us = trial.kernel.traits.name, median(timing.samples_us)
        rivals, peer, failure = (name, trial.choice.point), trial.kernel.traits.peer, None
        if finding.status is not Status.OK:
            failure = replace(finding, reason=f"right at first, but after timing: {finding.reason}")
        elif reason := self._why_not_its_time(trial, time_us, cache):
            failure = Finding(Status.WRONG, reason)
        elif self._job.check and time_us <= self._fastest_us.get(rivals, inf):
            further = trial.check_further(self._checker(trial.kernel))
            failure = further if further.status is not Status.OK else None
        if failure:
            self._finish(trial.kernel, trial, failure, needs_timing=True)
            return
        self._fastest_us[rivals] = min(time_us, self._fastest_us.get(rivals, inf))
        self._leaders[peer] = min((time_us, name), self._leaders.get(peer, (inf, name)))
        least_us = least_plausible_us(self._problem, self._device.machine)
        taints = timer.taints(timing, self._device.target.kind, self._settings.sustained, least_us)
        self._finish(
            trial.kernel,
            trial,
            replace(finding, warnings=taints + finding.warnings + trial.collect_warnings(time_us)),
            samples_us=timing.samples_us,
            prepare_us=prepare_us and round(prepare_us, 3),
            timer=trial.replay.timer,
            cache=cache,
            calls_per_sample=len(trial.replay.calls),
            conditions=timing.conditions,
        )

    def _why_not_its_time(self, trial: Trial, time_us: float, cache: str) -> str | None:
        """Right answers do not show that the timed calls computed them."""
        floor_us, limit = floor(self._problem, self._device.machine)
        if floor_us and limit and (reason := why_unreachable(self._problem, time_us, floor_us, limit, cache)):
            return reason
        if new_us := trial.time_on_new_inputs(time_us):
            return f"took {time_us:.3g} µs on inputs that it had seen and {new_us:.3g} µs on new ones: a cached answer?"
        return None
