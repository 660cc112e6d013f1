"""The period between scans, from stamps that may be noisy, or in another unit than seconds."""

import math
from collections import deque
from statistics import median_high

MAX_SCAN_PERIOD = 1.0  # seconds
DEFAULT_SCAN_PERIOD = 0.1  # seconds between scans whose stamps are missing or equal
_MIN_SCAN_PERIOD = 0.005  # seconds
_MAX_GAP = 20_000.0  # seconds
_HISTORY_LENGTH = 15  # differences of stamps, whose median is the steady period
_STEADY_TOLERANCE = 0.03  # of that period; a difference within it is taken as it is
_UNIT_NAMES = {1e-3: "milliseconds", 1e-6: "microseconds", 1e-9: "nanoseconds"}


class ScanClock:
    """Converts stamps to seconds. Their unit is the one that makes the scan period plausible."""

    def __init__(self) -> None:
        self.unit = 1.0  # seconds per unit of the stamps
        self._stamp: float | None = None
        self._difference: float | None = None
        self._periods: deque[float] = deque(maxlen=_HISTORY_LENGTH)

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
        if 0 < difference * self.unit <= MAX_SCAN_PERIOD:
            self._periods.append(difference * self.unit)
        return difference * self.unit

    def list_periods(self, measured: float) -> list[float]:
        """Return the seconds that may have passed, if `measure_period` last returned `measured`.

        The first is the default. An irregular difference is either true, or a whole number of
        steady periods with a late stamp at one end; only the sensor's motion can tell.
        """
        if len(self._periods) < 3:
            return [measured]
        steady = median_high(self._periods)
        if abs(measured - steady) < _STEADY_TOLERANCE * steady:
            return [measured]
        multiples = sorted({steady * max(round(measured / steady) - late, 1) for late in (0, 1)})
        return [*reversed(multiples), measured]
