"""Parses and formats durations and sizes as people write them."""

import decimal
import re

from tilewright.errors import TilewrightError

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def parse_duration(text: str) -> float:
    """Return the seconds in a text like `90`, `20m`, `1h30m` or `2 hours`."""
    plain = text.strip().lower()
    plain += "s" * bool(re.fullmatch(r"[\d.]+", plain))
    if not re.fullmatch(f"(?:{_PART})+", plain):
        raise TilewrightError(f"{text!r} is not a duration. Write it like 90s, 20m or 1h30m.")
    return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_PART, plain))


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def format_error(error: float) -> str:
    """Round an error up to two digits, so that `--error` with the result admits it."""
    return f"{float(decimal.Context(2, decimal.ROUND_CEILING).create_decimal(repr(error))):.2g}"


def format_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def format_ms(ms: float) -> str:
    """Format a time to three digits or more."""
    amount, unit = (1e3 * ms, "µs") if ms < 1 else (ms, "ms")
    return f"{amount:,.{(amount < 100) + (amount < 10)}f} {unit}"
