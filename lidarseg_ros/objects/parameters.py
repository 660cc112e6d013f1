"""The parameters of the tracking stage."""

from typing import NamedTuple


class TrackingParameters(NamedTuple):
    """Kernels compile these in as constants. Unless stated, units are metres and seconds."""

    # Free space (`history`)
    vacated_age: float = 0.4  # of the earlier scan whose tracked points are tested
    max_receding_speed: float = 20.0  # m/s
    max_magnification: float = 2.0
    max_history_length: int = 32  # scans; spans those ages up to 40 Hz
    history_sample_size: int = 3000  # tracked points that a scan keeps, at most
    vacated_prior_count: int = 2  # points; keeps a few stray ones from being a large fraction

    # Candidates (`segments`)
    # From the sensor, and above the ground:
    max_distance: float = 75.0
    max_height: float = 4.5
    min_height: float = 0.2  # lower points need a road user's label
    min_road_user_height: float = -0.3  # lower points are reflections in a wet road
    max_clearance: float = 0.45  # a road user's surface reaches down to it, whether seen or not
    # Within a segment, and per metre of range:
    max_range_step: float = 0.25
    range_step_slope: float = 0.015
    # Of a segment that is selected for its motion:
    min_free_pixels: int = 6
    min_free_fraction: float = 0.3
    min_road_user_fraction: float = 0.5  # of a segment that is selected for its labels
    max_person_height: float = 2.5  # a "person" below a higher part of its surface is a pole

    # Clusters (`clustering`)
    max_clusters: int = 256  # the largest are kept; bounds the cost of pairwise steps
    min_cluster_points: int = 2
    cell_size: float = 0.15
    link_distance: float = 0.5  # between cells of one cluster
    link_columns: float = 1.5  # the same for adjacent pixels, in widths of a pixel
    peak_radius: float = 0.4  # a person is the maximum of the density within it
    density_radius: float = 0.3
    min_cell_height: float = 0.1  # the weight of a cell that one beam hits

    # Merging (`detection`)
    fragment_margin: float = 0.3  # around a box, within which a smaller cluster is its fragment
    min_upright_top: float = 1.2  # a taller person beside a box is no fragment of it
    min_container_hits: int = 3  # from which a track's box is used
    # Clusters of classes that may exceed `long_size` also merge across a coupling, and across the
    # gaps between rays that graze their side.
    long_size: float = 10.0
    max_gap: float = 0.8
    gap_slope: float = 0.1  # per metre of range
    min_unchanged_fraction: float = 0.85  # of a detection's weight; such a cluster gives the axis

    # Box fitting (`boxes`)
    coarse_angle_count: int = 10
    refinement_count: int = 3
    edge_tolerance: float = 0.1
    max_end_width_ratio: float = 1.5  # to the class's width; a longer side is no front or rear

    # Association (`association`)
    # Metres from the predicted box or centroid:
    min_gate: float = 0.5
    max_gate: float = 8.0
    gate_sigmas: float = 2.5
    size_cost: float = 0.3
    category_cost: float = 0.5
    gate_cost: float = 0.3
    tentative_cost: float = 0.3
    max_cost: float = 3.0

    # Displacement (`registration`)
    sharpness: float = 40.0  # log likelihood per unit of normalised correlation
    min_prior_variance: float = 0.1**2  # m²

    # Filters (`tracks`)
    min_measurement_variance: float = 0.03**2
    measurement_scale: float = 0.3
    max_innovation_sigmas: float = 2.5  # a larger innovation is down-weighted
    min_heading_speed: float = 2.0  # m/s; from here on the velocity gives the yaw
    heading_weight: float = 4.0  # of the velocity, relative to the fitted axis
    # The moving tracks that their labels explain least claim the segments in their enlarged boxes.
    max_search_boxes: int = 8
    search_margin: float = 0.3
    # A larger object that drives gets this probability of being a vehicle:
    min_vehicle_diagonal: float = 2.5
    motion_vote: float = 0.2
    # In m/s, plus deviations of the velocity:
    max_anchored_speed: float = 1.5
    max_anchored_sigmas: float = 2.0
    max_gradual_growth: float = 1.5  # of a detection over its box, which is else refitted
    min_unanchored_evidence: float = 0.02  # a velocity without it comes from a changing view
    # Time constants of exponential decay:
    extent_time: float = 3.0
    vote_time: float = 2.0
    shape_time: float = 1.5

    # States (`evidence`)
    start_speed: float = 0.6
    stop_speed: float = 0.4
    # Fractions of the points that violate free space:
    start_evidence: float = 0.12
    stop_evidence: float = 0.04
    unlabelled_evidence_scale: float = 2.5  # of those thresholds, at a confidence of 0
    min_unlabelled_hits: int = 3
    min_unlabelled_points: int = 4
    # Time constants of exponential means:
    evidence_time: float = 0.3
    confidence_time: float = 0.5
    evidence_prior_count: float = 2.5  # points; keeps a few stray ones from being a large fraction
    # The confidence from which a track is reported: at its first detection, and later.
    instant_confidence: float = 0.85
    start_confidence: float = 0.65
    stop_confidence: float = 0.4
    min_moving_top: float = 0.3  # lower detections are ground next to a moving object
    # A mirror or an antenna of the ego vehicle: near the sensor, off the ground, and far too small.
    fixture_radius: float = 2.8
    min_fixture_bottom: float = 0.5
    max_fixture_points: int = 25
    max_overlap: float = 0.2  # of a vehicle's box with another's
    # Of a fragment at a vehicle's border: the distance from that box, and the share of its weight.
    max_fragment_distance: float = 0.8
    max_fragment_share: float = 0.15

    # Lifetime (`tracker`)
    # Seconds unseen:
    track_timeout: float = 1.5
    tentative_timeout: float = 0.25
    report_timeout: float = 0.35
    min_established_hits: int = 4
    min_relabel_hits: int = 3
    max_tracks: int = 512


TRACKING = TrackingParameters()
