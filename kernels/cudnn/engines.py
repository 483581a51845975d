"""The engines that can run a graph, the settings of their knobs, and the plans that those give."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import NamedTuple

from convprof.kernel import Launch, Problem, Unsupported

from .descriptors import Descriptor
from .graphs import Graph
from .knobs import Knobs, sweep
from .library import CudnnError, call, handle, handle_on

HEURISTICS = {"A": 3, "B": 1, "fallback": 2}
_NOT_TRUE_FP32 = {0, 1}  # the numerical notes for tensor cores and for inputs that are converted down
_MOST_KNOBS = 64


class Setting(NamedTuple):
    engine: int
    knobs: Knobs


class Plan:
    """It is built when it is first needed, because some engines compile code then."""

    def __init__(self, graph: Graph, config: Descriptor) -> None:
        self._graph, self._config = graph, config
        self.workspace_bytes = config.number("workspace")

    @cached_property
    def built(self) -> Descriptor:
        return Descriptor("plan", config=self._config, handle=handle())

    def bind(self, addresses: Mapping[str, int], workspace: int) -> Launch:
        try:
            plan = self.built
        except CudnnError as error:
            raise Unsupported(f"cuDNN cannot build this plan: {error}") from None
        if plan.number("workspace") > self.workspace_bytes:
            raise Unsupported("this plan needs more workspace than cuDNN announced")
        pointers = self._graph.pointers(addresses)
        pack = Descriptor("pack", uids=list(pointers), pointers=list(pointers.values()), workspace=workspace)
        return partial(self._execute, plan, pack)

    def _execute(self, plan: Descriptor, pack: Descriptor, stream: int) -> None:
        """As a method, it keeps the graph's constants alive."""
        call("cudnnBackendExecute", handle_on(stream), plan, pack)


class Engines:
    """Of one problem, in one of the forms of `Graph`."""

    def __init__(self, problem: Problem, precompiled: bool = False) -> None:
        self._graph = Graph(problem, precompiled)
        self._barred_notes = _NOT_TRUE_FP32 if problem.dtype == "fp32" else set()
        self._suggested: dict[str, list[Setting]] = {}
        self._plans: dict[Setting, Plan] = {}

    def suggested(self, mode: str) -> list[Setting]:
        """What one of cuDNN's heuristics lists, best first."""
        if mode not in self._suggested:
            try:
                heuristics = Descriptor("heuristics", graph=self._graph.descriptor, mode=HEURISTICS[mode])
                configs = heuristics.parts("results", "config")
            except CudnnError as error:
                if error.is_load_failure:
                    raise
                configs = []
            self._suggested[mode] = [setting for config in configs if (setting := self._adopt(config))]
        return self._suggested[mode]

    def swept(self) -> Iterator[Setting]:
        """All that the heuristics list, and then settings of every engine that takes the problem."""
        known = [setting for mode in HEURISTICS for setting in self.suggested(mode)]
        yield from known
        for index in range(self._graph.descriptor.number("engines")):
            with suppress(CudnnError):
                engine = self._engine(index)
                if self._is_allowed(engine):
                    ranges = dict(map(_range_of, engine.parts("knobs", "knob", _MOST_KNOBS)))
                    starts = [setting.knobs for setting in known if setting.engine == index]
                    yield from (Setting(index, knobs) for knobs in sweep(ranges, starts, partial(_takes, engine)))

    def plan(self, setting: Setting) -> Plan:
        """Raises CudnnError if the engine does not take the problem with those knobs."""
        if setting not in self._plans:
            engine = self._engine(setting.engine)
            if not self._is_allowed(engine):
                raise Unsupported("that engine does not compute in true fp32")
            self._plans[setting] = Plan(self._graph, _configured(engine, setting.knobs))
        return self._plans[setting]

    def _engine(self, index: int) -> Descriptor:
        return Descriptor("engine", graph=self._graph.descriptor, index=index)

    def _is_allowed(self, engine: Descriptor) -> bool:
        return not (self._barred_notes and self._barred_notes.intersection(engine.numbers("notes")))

    def _adopt(self, config: Descriptor) -> Setting | None:
        (engine,) = config.parts("engine", "engine", 1)
        if not self._is_allowed(engine):
            return None
        choices = config.parts("choices", "choice", _MOST_KNOBS)
        knobs = tuple(sorted((choice.number("type"), choice.number("value")) for choice in choices))
        setting = Setting(engine.number("index"), knobs)
        with suppress(CudnnError):
            if setting not in self._plans:
                self._plans[setting] = Plan(self._graph, config)
            return setting
        return None


def _range_of(knob: Descriptor) -> tuple[int, range]:
    return knob.number("type"), range(knob.number("least"), knob.number("most") + 1, max(1, knob.number("step")))


@cache
def _choice(knob: int, value: int) -> Descriptor:
    return Descriptor("choice", type=knob, value=value)


def _configured(engine: Descriptor, knobs: Knobs) -> Descriptor:
    choices = [_choice(knob, value) for knob, value in knobs]
    return Descriptor("config", engine=engine, choices=choices)


def _takes(engine: Descriptor, knobs: Knobs) -> bool:
    try:
        _configured(engine, knobs)
    except CudnnError:
        return False
    return True
