"""The worker's side of one job: build each case, check it alone, keep the fastest few, and time those together."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from convprof.check.arena import Arena, copies_for_cold_cache
from convprof.check.checker import Checker, Finding
from convprof.check.inputs import Pattern
from convprof.devices.device import Device
from convprof.devices.target import floor
from convprof.kernel.choice import Choice, choose, require_workspace_within
from convprof.kernel.contract import Built, Kernel
from convprof.measure import sampling
from convprof.measure.messages import Job, Step
from convprof.measure.recording import Recorder, classify
from convprof.measure.trial import Trial
from convprof.results.case import Case, Status, config_key

_FINALISTS = 3  # of each kernel, beside its default
_HOPELESS_FACTOR = 2.0  # a peer's config this much slower in one call is dropped at once
_HOPELESS_MARGIN_US = 5.0


class DeviceLost(Exception):
    """A fault has left the device unusable in this process."""


@dataclass(frozen=True, slots=True)
class _Finalist:
    trial: Trial
    finding: Finding


class Search:
    def __init__(
        self, device: Device, kernels: Mapping[str, Kernel], job: Job, send: Callable[[Step | Case], None]
    ) -> None:
        self._device, self._job, self._send = device, job, send
        self._kernels = [kernels[name] for name in job.kernels]
        self._problem, self._settings = job.problem.lowered(), job.settings
        self._recorder = Recorder(job, device.machine)

    def run(self) -> None:
        built = [(kernel, self._build(kernel)) for kernel in self._kernels]
        finalists = [finalist for kernel, cases in built for finalist in self._select(kernel, cases)]
        if self._settings.sustained or self._job.alone:
            for finalist in finalists:
                self._time_alone(finalist)
        elif finalists:
            self._time_together(finalists)

    @cached_property
    def _arena(self) -> Arena:
        l2_bytes = self._device.machine.l2_bytes
        rotate = self._settings.cache == "cold" and not self._settings.check_only
        copies = copies_for_cold_cache(self._problem, l2_bytes) if rotate else 1
        return Arena(self._device, self._problem, self._settings.seed, copies)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self._arena)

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

    def _choices(self, kernel: Kernel) -> list[Choice]:
        name, recorded = kernel.traits.name, self._job.recorded
        if self._job.frozen is not None:
            offered: list[Choice] | str = list(self._job.frozen[name])
        elif (name, config_key({})) in recorded:
            return []
        else:
            self._send(Step("choosing configs", name))
            offered = []
            with self._blaming(kernel, None, Status.CRASHED):
                offered = choose(kernel, self._problem, self._device.target, self._settings.tune, self._settings.pinned)
        if isinstance(offered, str):
            self._report(kernel, None, Status.UNSUPPORTED, offered)
            return []
        return [choice for choice in offered if (name, config_key(choice.config)) not in recorded]

    def _build(self, kernel: Kernel) -> list[tuple[Choice, Built]]:
        choices, cases = self._choices(kernel), []
        # Only compilers run side by side, and only while no fault is being hunted.
        in_turn = self._job.alone or kernel.traits.builds_on_device
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            calls = [partial(kernel.build, self._problem, choice.config, self._device.target) for choice in choices]
            results = [call if in_turn else pool.submit(call).result for call in calls]
            for choice, result in zip(choices, results, strict=True):
                self._send(Step("building", kernel.traits.name, choice, shared=not in_turn and len(choices) > 1))
                with self._blaming(kernel, choice, Status.BUILD_FAILED):
                    built = result()
                    require_workspace_within(built, self._job.most_workspace_bytes)
                    cases.append((choice, built))
        return cases

    def _select(self, kernel: Kernel, cases: list[tuple[Choice, Built]]) -> list[_Finalist]:
        prunes = self._settings.tune != "full" and self._job.frozen is None
        finalists: list[_Finalist] = []
        for choice, built in cases:
            self._send(Step("making inputs", kernel.traits.name, choice, cases=0))
            with self._blaming(kernel, choice, Status.CRASHED):
                # A peer offers dozens of configs, so only those that would be reported are checked.
                rivals = finalists if prunes and kernel.traits.peer and not choice.default else []
                if not rivals:  # with any, there is data, and a check loads its own
                    self._arena.load(Pattern.UNIFORM)
                if finalist := self._try(Trial(self._arena, kernel, choice, built, self._send), rivals):
                    finalists.append(finalist)
            finalists.sort(key=lambda each: each.trial.rough_us)
            for slow in finalists[_FINALISTS:] if prunes else ():
                if not slow.trial.choice.default:
                    finalists.remove(slow)
                    self._prune(slow.trial, finalists[0].trial)
        return finalists

    def _try(self, trial: Trial, rivals: list[_Finalist]) -> _Finalist | None:
        if rivals and trial.rough_us > _HOPELESS_FACTOR * rivals[0].trial.rough_us + _HOPELESS_MARGIN_US:
            self._prune(trial, rivals[0].trial)
            return None
        trial.capture()
        if len(rivals) >= _FINALISTS and trial.rough_us >= rivals[_FINALISTS - 1].trial.rough_us:
            self._prune(trial, rivals[0].trial)
            return None
        finding = trial.check(self._checker) if self._job.check else Finding(Status.OK)
        if finding.status is Status.OK and not self._settings.check_only:
            return _Finalist(trial, finding)
        self._finish(trial, finding)
        return None

    def _prune(self, trial: Trial, best: Trial) -> None:
        reason = f"{trial.rough_us / best.rough_us:.2f}x the time of a faster config in the search"
        self._finish(trial, Finding(Status.PRUNED, reason), search_us=round(trial.rough_us, 3))

    def _finish(self, trial: Trial, finding: Finding, **measured: Any) -> None:
        self._report(
            trial.kernel,
            trial.choice,
            finding.status,
            finding.reason,
            error_share=finding.error_share,
            workspace_bytes=trial.built.workspace_bytes,
            binaries=tuple(binary.key for binary in trial.built.binaries),
            launches=trial.launches,
            **measured,
        )

    def _time_alone(self, finalist: _Finalist) -> None:
        trial = finalist.trial
        with self._blaming(trial.kernel, trial.choice, Status.CRASHED):
            self._arena.load(Pattern.UNIFORM)
            prepare_us = trial.prepare()
            with trial.running("being timed"):
                if self._settings.sustained:
                    timing = sampling.sustained(self._device, trial.replay, trial.rough_us)
                else:
                    (timing,) = sampling.interleaved(self._device, [trial.replay], [trial.rough_us])
            self._conclude(finalist, timing, prepare_us)

    def _time_together(self, finalists: list[_Finalist]) -> None:
        trials = [finalist.trial for finalist in finalists]
        try:
            self._arena.load(Pattern.UNIFORM)
            prepare_us = [trial.prepare() for trial in trials]
            self._send(Step("timing", cases=len(trials), shared=True))
            timings = sampling.interleaved(
                self._device, [trial.replay for trial in trials], [trial.rough_us for trial in trials]
            )
        except (Exception, SystemExit) as error:
            self._send(Step("timing", shared=True))
            raise DeviceLost(str(error)) from error
        for finalist, timing, prepared_us in zip(finalists, timings, prepare_us, strict=True):
            with self._blaming(finalist.trial.kernel, finalist.trial.choice, Status.CRASHED):
                self._conclude(finalist, timing, prepared_us)

    def _conclude(self, finalist: _Finalist, timing: sampling.Timing, prepare_us: float | None) -> None:
        trial = finalist.trial
        finding = trial.check_on(Pattern.UNIFORM, self._checker) if self._job.check else finalist.finding
        if finding.status is not Status.OK:
            self._finish(trial, Finding(finding.status, f"right at first, but after timing: {finding.reason}"))
            return
        floor_us, _ = floor(self._problem, self._device.machine)
        self._finish(
            trial,
            finding,
            samples_us=timing.samples_us,
            prepare_us=prepare_us and round(prepare_us, 3),
            timer=trial.replay.timer,
            cache="cold" if self._arena.is_cold else "warm",
            calls_per_sample=len(trial.replay.calls),
            conditions=timing.conditions,
            warnings=sampling.taints(timing, self._device.target.kind, self._settings.sustained, floor_us),
        )
