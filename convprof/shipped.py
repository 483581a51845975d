"""Where the built-in kernels and problem sets are, in a wheel or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

KERNELS_DIR = _ROOT / "kernels"
INCLUDE_DIR = KERNELS_DIR / "include"
SETS_DIR = _ROOT / "configs"
