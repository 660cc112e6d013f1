"""The parameters of the ground stage."""

from typing import NamedTuple


class GroundParameters(NamedTuple):
    """Kernels compile these in as constants. Lengths are in metres, and slopes rise over run."""

    # Solid things among noise (`noise`)
    max_noise_distance: float = 30.0  # a particle beyond it returns too little light
    # In horizontal distance, and per metre of it:
    link_tolerance: float = 0.04
    link_tolerance_slope: float = 0.008
    max_noise_pixels: int = 40  # connected; a small thing close to the sensor has more
    fringe_tolerances: float = 2.0  # around a solid thing within which no point is noise
    min_solid_pixels: int = 3
    min_solid_height: float = 0.25
    min_solid_width: float = 0.6
    min_line_pixels: int = 4
    line_tolerance: float = 0.12
    max_line_spacing: float = 0.15  # of the distance
    min_precipitation_pixels: int = 100

    # Low obstacles (`protrusions`)
    # Between adjacent pixels, at the start of a run:
    min_rise: float = 0.05
    max_rise: float = 1.2
    max_run_distance: float = 35.0  # from the sensor
    max_run_length: float = 2.2
    min_clearance: float = 0.06  # of a run's top above the higher flank, on smooth paved ground
    roughness_gain: float = 2.0  # further clearance per mean height difference between flank pixels
    vegetated_clearance: float = 0.15  # further clearance in grass
    foot_fraction: float = 0.7  # of the clearance; lower points of a run stay ground
    max_kerb_height: float = 0.2
    min_kerb_length: float = 2.5
    max_kerb_slope: float = 0.08
    # Between pixels of one raised surface:
    max_link_distance: float = 0.6
    max_link_rise: float = 0.05

    # The surface (`surface`)
    cell_thickness: float = 0.12  # above a cell's lowest ground point that its level averages
    max_cell_step: float = 0.2  # a kerb
    # Between cells that both have ground:
    max_paved_slope: float = 0.3
    max_vegetated_slope: float = 0.8
    max_gap_slope: float = 0.22  # across the empty cells between two beams
    max_hidden_slope: float = 0.1  # behind an obstacle, and in the blind zone around the sensor
    bound_decay: float = 0.5  # a slope
    max_cell_extent: float = 0.3  # vertically; a cell with more holds a wall or an overhang
    horizon_margin: float = 0.3

    # Steps and drops (`steps`)
    max_slope: float = 0.35  # of ground that a planner may cross
    recovery_slope: float = 0.2  # behind a steeper rise, up to which its top is part of it
    min_step_slope: float = 0.07  # between two returns; a gentler change may be a hill
    max_rise_run: float = 2.0  # between two returns; a longer rise may be a ramp
    face_depth: float = 0.35  # of a step with more than one return on its face
    min_baseline: float = 0.3  # over which the slope beside a step is measured
    max_anchor_depth: float = 0.15  # below the surface; a lower return may be a reflection
    overhang: float = 0.3  # within which two returns are above each other


GROUND = GroundParameters()
