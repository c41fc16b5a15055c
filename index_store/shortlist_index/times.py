"""Parsing and converting times and time spans. Internally, both are whole microseconds."""

import re
import time
from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SECOND = 1_000_000
DAY = 86_400 * SECOND
NEVER = 2**63 - 1

_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": DAY, "w": 7 * DAY}


def now() -> int:
    return time.time_ns() // 1000


def parse_span(text: str) -> int:
    """Read "90s", "15m", "24h", "7d" or "2w", or raise ValueError."""
    match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?)([smhdw])", text)
    if not match:
        raise ValueError(f"{text!r} is not a span such as '90s', '15m', '24h', '7d' or '2w'")
    return round(float(match[1]) * _UNITS[match[2]])


def parse_time(text: str) -> int:
    """Read ISO 8601, in UTC unless it has a zone, or raise ValueError."""
    return from_datetime(datetime.fromisoformat(text))


def from_datetime(moment: datetime) -> int:
    zoned = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (zoned - EPOCH) // timedelta(microseconds=1)


def to_datetime(microseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=microseconds)
