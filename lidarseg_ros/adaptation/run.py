"""An adaptation run: labels a drive in hindsight, fine-tunes on it, and publishes the model."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from lidarseg_ros.adaptation.dataset import HELD_OUT, HINDSIGHT, LABELLED, write_dataset
from lidarseg_ros.adaptation.user_labels import find_label_files
from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.io.atomic import copy_atomically, remove_stale_outputs, write_atomically
from lidarseg_ros.io.recordings import Recording
from lidarseg_ros.labeller import Labeller
from lidarseg_ros.mapping.hindsight import Progress
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.networks import get_base_network
from lidarseg_ros.networks.serialisation import load_weights
from lidarseg_ros.segmenter import Segmenter
from lidarseg_ros.settings import SegmenterSettings
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.fine_tuning import FLOAT_MODEL
from lidarseg_ros.training.held_out import Comparison
from lidarseg_ros.training.run import compare_with_start, train
from lidarseg_ros.training.transfer import resolve_weights

_MANIFEST, _DATASET, _TRAINING = "adapt.json", "scans", "training"
_MODEL_FILES = ("model.safetensors", FLOAT_MODEL, "model.onnx")  # in the order of publication
_MACHINE_SETTINGS = {"device", "threads"}  # may change when a run is resumed


class AdaptationJob(NamedTuple):
    """The inputs of a run. `settings.model` is the starting weights, and `teacher` the labeller."""

    recording: Recording
    settings: SegmenterSettings
    labels: Path | None
    teacher: Path | None
    steps: int


def adapt_model(job: AdaptationJob, output: Path, track_progress: Progress) -> Comparison | None:
    """Run or resume in the directory `output`. A model that is worse stays in its subdirectory."""
    start, device = job.settings.model or "shipped", job.settings.device
    metadata = _read_start_metadata(resolve_weights(start))
    label_files = (
        find_label_files(job.recording, job.labels, metadata.classes) if job.labels else {}
    )
    _claim_directory(output, _build_manifest(job, label_files.values()))
    dataset, training = output / _DATASET, output / _TRAINING
    if not dataset.exists():
        settings: dict[str, Any] = dict(job.settings, model=job.teacher or job.settings.model)
        labeller = Labeller(Segmenter(**settings))
        write_dataset(
            job.recording, labeller, label_files, metadata.classes, dataset, track_progress
        )
    train(build_recipe(start, dataset, job.steps), dataset, training, device)
    comparison = compare_with_start(dataset, training, device)
    if not (comparison and comparison.is_worse):
        for name in _MODEL_FILES:
            if (training / name).exists():  # only an int8 model has `FLOAT_MODEL`
                copy_atomically(training / name, output / name)
    return comparison


def build_recipe(start: str, dataset: Path, steps: int) -> TrainingConfig:
    """Return the fine-tuning recipe for the directory that `write_dataset` wrote."""
    subsets = {path.name for path in dataset.iterdir()}
    recipe = {
        "start_from": start,
        "sources": [
            {"folders": [name], "predicted": True}
            for name in (HINDSIGHT, LABELLED)
            if name in subsets
        ],
        "validation": [HELD_OUT] if HELD_OUT in subsets else [],
        "steps": steps,
        "batch_size": 6,
    }
    return TrainingConfig.model_validate(recipe)


def _read_start_metadata(path: Path) -> ModelMetadata:
    if path.suffix != ".safetensors":
        raise LidarsegError(
            f"--model {path}: adapting needs trainable weights, a .safetensors file"
        )
    network, metadata = load_weights(path)
    metadata.check_is_segmentation_model(path)
    if not get_base_network(network).exportable:
        raise LidarsegError(f"--model {path}: {metadata.network} has no ONNX export")
    return metadata


def _build_manifest(job: AdaptationJob, label_files: Iterable[Path]) -> dict[str, Any]:
    """Return everything that the result depends on. Files are represented by digests."""
    scans = [(path.name, path.stat().st_size) for path in job.recording.files]
    start = job.settings.model
    return job.settings.model_dump(
        mode="json", exclude=_MACHINE_SETTINGS, exclude_defaults=True
    ) | {
        "input": hashlib.sha256(repr((scans, len(job.recording))).encode()).hexdigest(),
        "model": _hash_files([resolve_weights(start)] if start else []),
        "teacher": _hash_files([job.teacher] if job.teacher else []),
        "labels": _hash_files(label_files),
        "steps": job.steps,
    }


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with wrap_errors(path):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _claim_directory(output: Path, manifest: dict[str, Any]) -> None:
    """Raise unless `output` is unused or is a run of the same `manifest`."""
    remove_stale_outputs(output)
    path = output / _MANIFEST
    if path.exists() and (output / _DATASET).exists():
        with wrap_errors(path, TypeError):
            stored = dict(json.loads(path.read_bytes()))
        if changed := [key for key in stored | manifest if stored.get(key) != manifest.get(key)]:
            raise LidarsegError(
                f"{output}: is a run that differs in {', '.join(changed)}; use another --output"
            )
    elif output.exists() and (not output.is_dir() or {*output.iterdir()} - {path}):
        raise LidarsegError(f"{output}: exists and is not a run of adapt; use another --output")
    else:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest, indent=1))
