"""What each track did over its whole life."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from lidarseg_ros.odometry.stamps import DEFAULT_SCAN_PERIOD
from lidarseg_ros.result import Result
from lidarseg_ros.scan_data import ScanData


@dataclass
class TrackSummary:
    """The sums over one track's scans. Distances are in metres."""

    displacement: np.ndarray = field(default_factory=lambda: np.zeros(3))  # integral of velocity
    travel: float = 0.0  # the largest norm of `displacement` so far
    votes: Counter[int] = field(default_factory=Counter)  # by label id
    vote_total: float = 0.0


class TrackTable:
    """Numbers the tracks of all frame ids and runs from 1, and sums their histories."""

    def __init__(self) -> None:
        self.summaries = [TrackSummary()]
        self._indices: dict[str, dict[int, int]] = {}  # by frame id, then by track id

    def add_result(self, frame: str, scan: ScanData, result: Result) -> np.ndarray:
        """Return the (N,) int32 index in `summaries` of each point's track; 0 for none."""
        if scan.motion.discontinuity:
            self._indices.pop(frame, None)
        indices = self._indices.setdefault(frame, {})
        local_from_cloud = (scan.motion.local_from_rays @ scan.rays_from_cloud)[:3, :3]
        tracked = np.flatnonzero(result.track_id)
        tracked_ids, point_tracks = result.track_id[tracked], np.zeros(len(result.label), np.int32)
        for entry in result.objects:
            if entry.id not in indices:
                indices[entry.id] = len(self.summaries)
                self.summaries.append(TrackSummary())
            summary, members = self.summaries[indices[entry.id]], tracked[tracked_ids == entry.id]
            point_tracks[members] = indices[entry.id]
            step = local_from_cloud @ entry.velocity * (scan.motion.period or DEFAULT_SCAN_PERIOD)
            summary.displacement += step
            summary.travel = max(summary.travel, float(np.linalg.norm(summary.displacement)))
            weight = len(members) ** 0.5  # the errors of one scan's points are correlated
            summary.votes[entry.label] += weight * entry.probability
            summary.vote_total += weight
        return point_tracks

    def pool_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each track's label and its probability, both (T,); 0 for a track without votes."""
        label = np.zeros(len(self.summaries), np.uint16)
        probability = np.zeros(len(self.summaries), np.float32)
        for index, summary in enumerate(self.summaries):
            if summary.vote_total:
                label[index], votes = summary.votes.most_common(1)[0]
                probability[index] = votes / summary.vote_total
        return label, probability
