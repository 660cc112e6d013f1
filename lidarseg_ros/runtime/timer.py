"""Wall time by pipeline stage."""

from time import perf_counter


class StageTimer:
    """`seconds` maps each stage's name to its duration."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._stage_start = perf_counter()

    def end_stage(self, name: str) -> None:
        now = perf_counter()
        self.seconds[name], self._stage_start = now - self._stage_start, now
