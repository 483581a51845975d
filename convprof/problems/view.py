"""Where x or y lies inside a wider or pitched tensor."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, slots=True)
class View:
    channels: int | None = None  # of the wider tensor; None when it is no wider
    channel_offset: int = 0
    row_pitch: int | None = None  # elements from one row (the innermost spatial axis) to the next; None when dense
    device_offset: bool = False  # an int64 in device memory, a number of bytes, is added to the address at launch

    def stated(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name))}


@dataclass(frozen=True, slots=True)
class Views:
    """Of x and y, or of their gradients."""

    x: View = View()
    y: View = View()

    def stated(self) -> dict[str, Any]:
        return {name: stated for name in "xy" if (stated := getattr(self, name).stated())}
