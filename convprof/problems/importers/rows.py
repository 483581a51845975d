"""Turns a row of a table into the fields of a problem, given what each column holds."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from convprof.errors import InputError
from convprof.problems.fields import AXIS_FIELDS, FLAG_FIELDS, Key, find_key
from convprof.problems.importers.findings import Fields, Skipped, entry_of
from convprof.problems.importers.tensors import integers
from convprof.problems.mistakes import Mistake, Mistakes, Place, labelled, shortened
from convprof.problems.problem import STATISTICS, Problem
from convprof.problems.spellings import KIND, SIDES
from convprof.problems.validation import Invalid, missing_fields, resolve
from convprof.problems.values import OP_ALIASES, integer_bounds, read_integer, value_text

# What a column may hold beside the fields of a problem.
_OTHER_KEYS = {
    KIND: Key(KIND),
    "out_size": Key("out_size"),
    **{f"out_{letter}": Key("out_size", axis) for axis, letter in enumerate("whd", 1)},
    **{f"pad_{side}": Key("pad", part=side) for side in SIDES},
}
_WHOLE = re.compile(r"\+?[0-9]{1,20}(?:\.[0-9]{1,20})?(?:[eE]\+?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_CONVOLUTION = re.compile("conv|transpose|^trans$")
_TRANSPOSED = re.compile("transpose|deconv|^trans$")
_DEPTHWISE = re.compile(r"depthwise(?!.*separable)|^dw(?:$|[ _-]?conv)")
_NO_CONVOLUTION = re.compile("pool|norm|relu|softmax|dropout|flatten|concat|upsampl|^(?:add|bn)$")
_MATRIX_PRODUCT = re.compile("linear|gemm|matmul|^(?:fc|dense)$")


@dataclass(frozen=True, slots=True)
class Row:
    place: Place
    cells: Sequence[str]
    delimiter: str = ","

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    def require(self, needed: int, most: int) -> None:
        """A cell too few or too many shifts the others, and no one can tell which."""
        if len(self.cells) < needed or any(self.cells[most:]):
            raise Mistake(
                f"has {len(self.cells)} cells, and the header has {most}; quote any cell that holds the separator"
            )


def is_meaning(spelling: str) -> bool:
    return spelling in _OTHER_KEYS or find_key(spelling) is not None


def key_of(meaning: str) -> Key:
    return find_key(meaning) or _OTHER_KEYS[meaning]


def takes(meaning: str, cell: str) -> bool:
    """Whether the cell would be a valid value."""
    if meaning == KIND:
        return any(each.search(cell[:100].lower()) for each in (_CONVOLUTION, _DEPTHWISE, _NO_CONVOLUTION))
    mistakes = Mistakes()
    try:
        entry_of(((meaning, _text(meaning, cell, ";")),), Place(""), mistakes)
    except (Mistake, InputError):
        return False
    return not mistakes.count


def row_fields(row: Row, meanings: Mapping[int, str], names: Sequence[str], note: Callable[[str], None]) -> Fields:
    values = _values(row, meanings)
    if outputs := {key_of(meaning).axis: values.pop(meaning) for meaning in list(values) if _is_output(meaning)}:
        columns = ", ".join(names[index] for index, meaning in meanings.items() if _is_output(meaning))
        if pad := labelled(shortened(columns), _padding_for, outputs, values):
            values["pad"] = pad
            note("no column gives the padding, so it is worked out from the output's size")
    return tuple(values.items())


def may_be_padding(row: Row, meanings: Mapping[int, str]) -> bool:
    """A padding as wide as the filter would only add outputs that see no input."""
    try:
        problem = _geometry(_values(row, meanings))
    except (Mistake, Skipped):
        return True
    return not problem or all(max(pad) < span for pad, span in zip(problem.pad, problem.span, strict=True))


@lru_cache(maxsize=4096)
def whole_number_text(cell: str, decimal_comma: bool) -> str:
    """`64.0` and `6.4E+01` as `64`. Any other text is left for the validator."""
    text = cell.removeprefix("=").strip("\"'")
    if _GROUPED.fullmatch(text):
        raise Mistake(f"{text} can be read in more than one way; write whole numbers with no separators")
    if _WHOLE.fullmatch(number := text.replace(",", ".") if decimal_comma else text):
        value = Decimal(number)
        if value == value.to_integral_value():
            return str(int(value))
    return text


def _is_output(meaning: str) -> bool:
    return meaning in _OTHER_KEYS and meaning.startswith("out")


def _values(row: Row, meanings: Mapping[int, str]) -> dict[str, str]:
    cells = {meaning: cell for index, meaning in meanings.items() if (cell := row.cell(index))}
    implied = _implied_by_kind(cells.pop(KIND), cells) if KIND in cells else {}
    values = {meaning: _text(meaning, cell, row.delimiter) for meaning, cell in cells.items()}
    if not _OTHER_KEYS.keys().isdisjoint(values):
        _join_sides(values)
    # A layer's bias is often repeated in the rows of its gradients, where it takes no part.
    if "epilogue.bias" in values and OP_ALIASES.get(op := values.get("op", "").lower(), op) in ("dgrad", "wgrad"):
        del values["epilogue.bias"]
    if values.get("dynamic", "").lower() in ("true", "yes", "1", "no", "0"):  # some flag, such as a kernel's config has
        del values["dynamic"]
    if values.get("statistics", "").lower() not in ("", *STATISTICS):  # a table's own, such as "median"
        del values["statistics"]
    return implied | values


def _implied_by_kind(kind: str, cells: Mapping[str, str]) -> dict[str, str]:
    word, given = kind[:100].lower(), {key_of(meaning).field for meaning in cells}
    is_other = _NO_CONVOLUTION.search(word) or (_MATRIX_PRODUCT.search(word) and "filter" not in given)
    if is_other and not _CONVOLUTION.search(word):
        raise Skipped(f"{shortened(kind)} is no convolution")
    implied = {"transposed": "true"} if _TRANSPOSED.search(word) and "transposed" not in given else {}
    return implied | ({"groups": "depthwise"} if _DEPTHWISE.search(word) and "groups" not in given else {})


def _join_sides(values: dict[str, str]) -> None:
    ends: dict[str, list[str]] = {}
    for side, (axis, end) in SIDES.items():
        if text := values.pop(f"pad_{side}", None):
            ends.setdefault(f"pad_{axis}", ["0", "0"])[end] = text
    for spelling, pair in ends.items():
        if values.setdefault(spelling, ":".join(pair)) != ":".join(pair):
            raise Mistake(f"{spelling} is given both as a whole and by its sides; keep one")


@lru_cache(maxsize=4096)
def _text(meaning: str, cell: str, delimiter: str) -> str:
    key = key_of(meaning)
    if key.part == "activation" and cell.lower() in ("linear", "identity"):
        return "none"
    if not (integer_bounds(key) or key.field in ("count", *FLAG_FIELDS) or key.part == "bias"):
        return cell
    # In a padding, 1,0 may well be two numbers.
    decimal_comma = delimiter != "," and (key.field not in ("pad", "output_pad") or (key.axis > 0 and delimiter == ";"))
    return labelled(meaning, whole_number_text, cell, decimal_comma)


def _geometry(values: Mapping[str, str]) -> Problem | None:
    """None if the row is a sweep, or has a mistake. That is reported later, unless --set mends it."""
    wanted = (*AXIS_FIELDS, "transposed")
    return _resolved(tuple(pair for pair in values.items() if key_of(pair[0]).field in wanted))


@lru_cache(maxsize=1024)
def _resolved(fields: Fields) -> Problem | None:
    settings = entry_of((*fields, ("c", "1"), ("k", "1")), Place(""), Mistakes()).settings
    if missing_fields(settings) or any(len(setting.values) != 1 for setting in settings):
        return None
    try:
        return resolve(settings, [setting.values[0] for setting in settings], "")
    except Invalid:
        return None


def _padding_for(outputs: Mapping[int, str], values: Mapping[str, str]) -> str | None:
    """Checks the output's size. Returns the padding that gives it, if the row needs one and states none."""
    is_padded = any(key_of(meaning).field == "pad" for meaning in values)
    problem = _geometry(values)
    # With no padding, a small input has no output at all.
    if not (known := problem or (None if is_padded else _geometry({**values, "pad": "same"}))):
        return None
    whole = integers(outputs.get(0, ""))
    whole *= known.rank if len(whole) == 1 else 1
    if len(whole) not in (0, known.rank):
        raise Mistake(f"has {len(whole)} axes, and the input has {known.rank}; leave it out with --column NAME=ignore")
    stated = dict(enumerate(whole))
    stated |= {known.rank - axis: read_integer(text, 1) for axis, text in outputs.items() if 0 < axis <= known.rank}
    if problem and all(problem.out_size[axis] == out for axis, out in stated.items()):
        return None
    if not is_padded and not known.transposed and len(stated) == known.rank:
        pads = list(map(_padding, map(stated.__getitem__, range(known.rank)), known.size, known.span, known.stride))
        if all(pads):
            return f"[{', '.join(map(str, pads))}]"
    computed = f"give {value_text(problem.out_size)}" if problem else "give none"
    raise Mistake(
        f"the output's size is {'x'.join(str(stated[axis]) for axis in sorted(stated))}, but the other columns "
        f"{computed}; correct the stride or the padding, or leave a column out with --column NAME=ignore"
    )


def _padding(out: int, size: int, span: int, stride: int) -> str | None:
    """Both sides are alike if that gives the output, because that is how frameworks state a layer."""
    least = (out - 1) * stride + span - size
    after = max(-(-least // 2), 0)
    if least <= -stride or after >= span:
        return None
    return f"{after if 2 * after < least + stride else after - 1}:{after}"
