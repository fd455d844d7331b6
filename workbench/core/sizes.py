"""Sizes in bytes, as people type them."""

import math
import re
from decimal import Decimal
from numbers import Real

from workbench.core.errors import InputError

Size = int | float | str

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?")


def parse_size(size: Size, what: str = "size") -> int:
    """Parse a number of bytes. G and GB are 10⁹, and GiB is 2³⁰.

    >>> [parse_size(size) for size in ("4G", "3.5 GiB", "60mb", "80e6", 80e6)]
    [4000000000, 3758096384, 60000000, 80000000, 80000000]
    """
    if isinstance(size, str) and (parsed := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, binary = parsed.groups("")
        return int(Decimal(number) * (1024 if binary else 1000) ** "_kmgt".index(prefix or "_"))
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(size)
    raise InputError(f"{what} must be bytes, such as 80e6, 60MB, 4G or 3.5GiB; got {size!r:.40}")
