"""cuDNN as a peer. A config is an engine and its knobs, for one form of the problem."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from convprof.kernel import (
    Bound,
    Built,
    Config,
    Operands,
    Problem,
    Target,
    Unsupported,
    driver_cuda_version,
)

from .engines import HEURISTICS, Engines, Setting
from .graphs import has_precompiled_form
from .library import CudnnError, backend, cannot_load, version
from .padding import Padding, is_worth_padding, padded

DEVICE = "cuda"
PEER = True
FEATURES = ("epilogue",)
BUILDS_ON_DEVICE = True

_FIRST_WITHOUT_VOLTA = (9, 11)
_QUICK_OF_OTHER_FORMS = 4  # a quick search tries all that is listed for the first form, and so many for each other

_engines = lru_cache(maxsize=4)(Engines)  # of each form of one problem
_padding = lru_cache(maxsize=1)(Padding)


class _Form(NamedTuple):
    """How the problem is put to cuDNN. A config has only those of these keys that are true."""

    padded: bool
    precompiled: bool

    def engines(self, problem: Problem) -> Engines:
        return _engines(padded(problem) if self.padded else problem, self.precompiled)

    def config(self, setting: Setting) -> Config:
        knobs = {f"k{knob}": value for knob, value in setting.knobs}
        return {"engine": setting.engine} | knobs | {key: True for key, is_so in self._asdict().items() if is_so}


def missing() -> str | None:
    try:
        backend()
    except (ImportError, OSError, RuntimeError) as error:
        return cannot_load(error)
    if backend().cudnnGetCudartVersion() >= 13000 and 0 < driver_cuda_version() < 13000:
        return cannot_load("it is built for CUDA 13, which needs driver 580")
    return None


def versions() -> dict[str, str]:
    return {"cudnn": ".".join(map(str, version()))}


def configs(problem: Problem, target: Target) -> Sequence[Config] | str:
    """What cuDNN's heuristics list, in their order."""
    if target.capability < 75 and version() >= _FIRST_WITHOUT_VOLTA:
        return f"cuDNN dropped {target.arch} at 9.11; run: pip install 'nvidia-cudnn-cu12<9.11'"
    found: list[Config] = []
    reasons = []
    for form in _forms(problem):
        try:
            settings = _suggested(form.engines(problem), ["A"] if found else list(HEURISTICS))
            found += map(form.config, settings[: _QUICK_OF_OTHER_FORMS if found else None])
        except Unsupported as refusal:
            reasons.append(str(refusal))
        except CudnnError as error:
            reasons.append(cannot_load(error) if error.is_load_failure else f"cuDNN has no plan: {error}")
    return found or reasons[0]


def more_configs(problem: Problem, target: Target) -> Iterator[Config]:
    for form in _forms(problem):
        with suppress(Unsupported, CudnnError):
            yield from map(form.config, form.engines(problem).swept())


def build(problem: Problem, config: Config, target: Target) -> Built:
    form = _Form(*(config.get(key, False) for key in _Form._fields))
    if form not in _forms(problem):
        raise Unsupported("this problem does not have that form")
    knobs = sorted((int(key[1:]), value) for key, value in config.items() if key.startswith("k"))
    try:
        plan = form.engines(problem).plan(Setting(config["engine"], tuple(knobs)))
    except CudnnError as error:
        raise Unsupported(f"this cuDNN has no such plan: {error}") from None
    padding = _padding(problem, target) if form.padded else None
    built = Built((plan, padding), workspace_bytes=plan.workspace_bytes)
    return padding.around(built) if padding else built


def bind(built: Built, operands: Operands) -> Bound:
    plan, padding = built.state
    if padding:
        bound: Bound = padding.bind(operands, plan.bind)
        return bound
    return Bound(plan.bind({name: tensor.pointer for name, tensor in operands.tensors().items()}, operands.workspace))


def _forms(problem: Problem) -> list[_Form]:
    paddings, patterns = (
        [False, True] if test(problem) else [False] for test in (is_worth_padding, has_precompiled_form)
    )
    return [_Form(*each) for each in product(paddings, patterns)]


def _suggested(engines: Engines, modes: Sequence[str]) -> list[Setting]:
    """From the first that builds, since that one is the default. The heuristics also list plans that do not."""
    settings = list(dict.fromkeys(each for mode in modes for each in engines.suggested(mode)))
    errors = []
    for index, setting in enumerate(settings):
        try:
            engines.plan(setting).built  # noqa: B018
            return settings[index:]
        except CudnnError as error:
            errors.append(error)
    raise max(errors, key=lambda error: error.is_load_failure, default=CudnnError("its heuristics list none"))
