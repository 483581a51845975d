"""The worker's side of `profile` and `run --sanitize`: launches a case for CUPTI, ncu or compute-sanitizer to watch."""

from dataclasses import replace
from math import ceil
from statistics import median

from convprof.analysis.bottlenecks import Span
from convprof.backends.cuda.compilers import cache_key
from convprof.backends.discovery import cuda_extra, install_hint
from convprof.check.inputs import Pattern
from convprof.check.operands import Arena
from convprof.kernel.contract import Built, Choice, Kernel
from convprof.measure.messages import CaseKey, Probed, Step, error_text
from convprof.measure.search import Search
from convprof.store.case import Status, config_key

_TRACED_CALLS = 16
_MOST_TRACED_US = 100e3


def range_name(problem_id: str, key: CaseKey) -> str:
    """The NVTX range around a case's call, by which its launches are found in the report of ncu."""
    return f"convprof_{cache_key(problem_id, key)[:12]}"


class Probe(Search):
    """It builds a job's frozen configs and blames their errors as a search does, and then only launches them."""

    def run(self) -> None:
        probe = {"trace": self._trace, "counters": self._count, "sanitizer": self._launch_bare}[self._job.probe or ""]
        for kernel, cases in self._build(self._kernels, self._choices):
            for choice, built in cases:
                with self._blaming(kernel, choice, Status.CRASHED):
                    key = kernel.traits.name, config_key(choice.config)
                    self._send(probe(Probed(key), kernel, choice, built))

    def _trace(self, answer: Probed, kernel: Kernel, choice: Choice, built: Built) -> Probed:
        """The replay is the one that the timer uses, so the launches see the same cache and overlap."""
        from convprof.backends.cuda import cupti

        try:
            cupti.start()
        except (RuntimeError, ValueError, OSError) as error:
            cause = error_text(error).split("\n")[0][:120]
            return replace(answer, missing=f"CUPTI cannot be used ({cause}); {install_hint(cuda_extra())}")
        trial = self._start(kernel, choice, built)
        trial.capture()
        length = len(trial.replay.calls)
        turns = ceil(min(_TRACED_CALLS, _MOST_TRACED_US / trial.rough_us) / length)

        def replay() -> None:
            with trial.running("being traced"):
                for _ in range(turns):
                    trial.replay()

        replay()
        activities = cupti.activities_of(replay)
        each = len(activities) // (turns * length)
        calls = [activities[first : first + each] for first in range(0, len(activities), each or 1)]
        if not each or len({tuple(sorted(activity.name for activity in call)) for call in calls}) > 1:
            return replace(answer, missing="the trace does not show the same launches in every call")
        spans = []
        for index, activity in enumerate(calls[0]):
            times_ns = [call[index].end_ns - call[index].start_ns for call in calls]
            overlaps_ns = [
                min(call[index].end_ns, max(before.end_ns for before in call[:index])) - call[index].start_ns
                for call in calls * bool(index)
            ]
            spans.append(Span(activity.name, median(times_ns) / 1e3, max(0, median(overlaps_ns or [0])) / 1e3))
        return replace(answer, spans=tuple(spans))

    def _count(self, answer: Probed, kernel: Kernel, choice: Choice, built: Built) -> Probed:
        from cuda.bindings import driver as cu
        from cupy.cuda import nvtx

        trial = self._start(kernel, choice, built)
        with trial.running("being profiled"):
            cu.cuProfilerStart()
            nvtx.RangePush(range_name(self._job.problem.id, answer.key))
            try:
                trial.replay.calls[0](self._device.stream)
                self._device.synchronize()
            finally:
                nvtx.RangePop()
                cu.cuProfilerStop()
        return answer

    def _launch_bare(self, answer: Probed, kernel: Kernel, choice: Choice, built: Built) -> Probed:
        """Each buffer is an allocation of its own with no guard band, so that memcheck knows where it ends."""
        import cupy

        self._send(Step("making inputs", kernel.traits.name, choice, cases=0))
        arena = Arena(self._device, self._problem, self._settings.seed, 1)
        arena.load(Pattern.UNIFORM)
        arena.poison(Pattern.UNIFORM)
        with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
            copies = {name: buffer.span(0).copy() for name, buffer in arena.buffers().items()}
            scratch = [cupy.empty(size or 1, "uint8") for size in (built.workspace_bytes, built.prepared_bytes)]
        address, buffers = self._device.address, arena.buffers()
        operands = arena.operands(0, *map(address, scratch))
        for name, tensor in operands.tensors().items():
            moved = replace(tensor, pointer=tensor.pointer - buffers[name].address(0) + address(copies[name]))
            operands = replace(operands, **{name: moved})  # type: ignore[arg-type]
        self._device.synchronize()
        self._send(Step("running under compute-sanitizer", kernel.traits.name, choice))
        bound = kernel.bind(built, operands)
        for step in filter(None, [bound.prepare, bound.launch]):
            step(self._device.stream)
        self._device.synchronize()
        return answer
