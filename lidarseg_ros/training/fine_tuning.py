"""The defaults of a fine-tuning recipe, and the export of its model."""

from itertools import islice
from pathlib import Path

from torch import nn

from lidarseg_ros.conversion.calibration import generate_scan_inputs
from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.inference.precision import quantise_model
from lidarseg_ros.io.scans import Scan, read_scan_file
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.networks.serialisation import export_onnx, load_weights
from lidarseg_ros.simulation.drive import drive
from lidarseg_ros.simulation.sensors import SENSORS
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.held_out import split_source
from lidarseg_ros.training.transfer import check_same_network, has_compatible_units

START_WEIGHTS, FLOAT_MODEL = "start_from.safetensors", "model-float32.onnx"
_DEFAULTS = {"steps": 300, "save_every": 100, "learning_rate": 5e-4, "weight_decay": 0.0}
_CALIBRATION_SCANS = 8  # of the sources
_CALIBRATION_SENSORS = ("hdl64", "vlp32", "vlp16")


def complete_recipe(config: TrainingConfig, start: Path) -> TrainingConfig:
    """Fill in the keys that `config` does not state; those of `model` from the weights `start`."""
    old, stated = load_weights(start)[1], config.model_dump(exclude_unset=True)
    changes = config.model.model_dump(include=config.model.model_fields_set)
    check_same_network(start, old, changes.get("network", old.network))
    model = old.model_dump()
    if "classes" in changes and config.model.classes != old.classes:
        model["macro_classes"] = None
    with wrap_errors(f"start_from: {config.start_from}"):
        completed = TrainingConfig.model_validate(_DEFAULTS | stated | {"model": model | changes})
    memory = completed.model.memory
    if memory and completed.window < 2:
        old_sites = old.memory.sites if old.memory else ()
        if not (has_compatible_units(old.memory, memory) and set(memory.sites) <= set(old_sites)):
            raise LidarsegError("model.memory: new recurrent units need a window of 2 or more")
    return completed


def export_models(
    network: nn.Module, metadata: ModelMetadata, config: TrainingConfig, data: Path, path: Path
) -> None:
    """Write an int8 model to `path`, and `FLOAT_MODEL` beside it.

    Simulated drives join the calibration, so that other sensors and the states are not clipped.
    """
    float_model = path.with_name(FLOAT_MODEL)
    export_onnx(network, metadata, float_model)
    files = [scan for source in config.sources for scan in split_source(config, source, data)[0]]
    recorded = islice(files, 0, None, len(files) // _CALIBRATION_SCANS + 1)
    simulated = [
        [Scan(scan.points, None, None, scan.pose, scan.stamp) for scan in drive(SENSORS[name], 3)]
        for name in _CALIBRATION_SENSORS
    ]
    sequences = [*simulated, *([read_scan_file(scan.points)] for scan in recorded)]
    quantise_model(float_model, generate_scan_inputs(float_model, sequences), path)
