"""The period between scans, from stamps that may be in another unit than seconds."""

import math

MAX_SCAN_PERIOD = 1.0  # seconds
DEFAULT_SCAN_PERIOD = 0.1  # seconds between scans whose stamps are missing or equal
_MIN_SCAN_PERIOD = 0.005  # seconds
_MAX_GAP = 20_000.0  # seconds
_UNIT_NAMES = {1e-3: "milliseconds", 1e-6: "microseconds", 1e-9: "nanoseconds"}


class ScanClock:
    """Converts stamps to seconds. Their unit is the one that makes the scan period plausible."""

    def __init__(self) -> None:
        self.unit = 1.0  # seconds per unit of the stamps
        self._stamp: float | None = None
        self._difference: float | None = None

    @property
    def warning(self) -> str | None:
        name = _UNIT_NAMES.get(self.unit)
        return name and f"The stamps are in {name}, not seconds; they are converted"

    def measure_period(self, stamp: float | None) -> float | None:
        """Return the seconds since the previous call's `stamp`; None unless both are given."""
        previous, self._stamp = self._stamp, stamp
        if stamp is None or previous is None:
            return None
        difference = float(stamp) - float(previous)
        # A single outlier is a gap in the stream, not a change of unit. A first difference has
        # nothing to compare with, and decides only if it is too large for a gap.
        if self._difference is None:
            is_regular = difference >= _MAX_GAP
        else:
            is_regular = self._difference / 2 < difference < 2 * self._difference
        if _MIN_SCAN_PERIOD < difference < MAX_SCAN_PERIOD:
            self.unit = 1.0
        elif is_regular:
            units = (
                u for u in _UNIT_NAMES if 4 * _MIN_SCAN_PERIOD < difference * u < MAX_SCAN_PERIOD
            )
            self.unit = next(units, self.unit)
        if 0 < difference < math.inf:
            self._difference = difference
        return difference * self.unit
