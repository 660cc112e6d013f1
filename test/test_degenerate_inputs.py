import os
import subprocess
import sys

import degenerate_inputs
import pytest


@pytest.mark.parametrize("seed", degenerate_inputs.SEEDS)
def test_random_input_gets_one_label_per_point(segmenter, seed):
    degenerate_inputs.check_random_input(segmenter, seed)


def test_degenerate_scans_within_a_drive_get_one_label_per_point(segmenter):
    degenerate_inputs.check_interrupted_drive(segmenter)


def test_kernels_stay_within_array_bounds(tmp_path):
    """numba's cache key omits these options, so the run has its own cache directory."""
    options = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    options |= {"NUMBA_OPT": "1", "NUMBA_LOOP_VECTORIZE": "0"}  # shortens the compilation
    command = [sys.executable, degenerate_inputs.__file__]
    process = subprocess.run(
        command, env=os.environ | options, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
