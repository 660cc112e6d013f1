"""`OUT/<name>.json`: what an output of a batch was computed from, and which files it has."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from lidarseg_ros.io.atomic import write_atomically
from lidarseg_ros.io.recordings import FileScans, Recording
from lidarseg_ros.model.metadata import REFINER_NETWORK
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.settings import GEOMETRIC_MODEL, SegmenterSettings

_MAX_MANIFEST_BYTES = 1 << 26


class Manifest(BaseModel):
    """One recording's manifest. Those of 0.2.0 have only the first four fields."""

    source: str
    scans: int
    topics: tuple[str | None, str | None]
    settings: dict[str, Any]
    options: dict[str, Any] = {}  # the output's settings and --columns, where not the default
    data_losses: list[str] = []  # the damaged parts of the input that were skipped
    input_digest: str | None = None
    model_digest: str | None = None
    # Bytes by file name: the files in the output directory, or the bag.
    files: (
        dict[Annotated[str, Field(pattern=r"^[^/]+\.(label|mcap|pcd|ply|las|laz)$")], int] | None
    ) = None
    complete: bool = True  # false while the files are being renamed


def read_manifest(path: Path) -> Manifest | None:
    """Return None if `path` is missing or is not a manifest."""
    if not path.is_file() or path.stat().st_size > _MAX_MANIFEST_BYTES:
        return None
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        return None


def write_manifest(path: Path, manifest: Manifest) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(manifest.model_dump_json(indent=1), "utf-8")


def get_model_files(settings: SegmenterSettings) -> dict[str, Path]:
    """Return the files that the settings `model` and `refine` name."""
    values = (
        ("model", settings.model, GEOMETRIC_MODEL),
        ("refine", settings.refine, REFINER_NETWORK),
    )
    return {key: Path(name) for key, name, built_in in values if name and name != built_in}


def compute_input_digest(recording: Recording) -> str:
    """Hash the input files' names, sizes and modification times, and the poses and stamps."""
    digest = hashlib.sha256()
    for path in recording.files:
        status = path.stat()
        digest.update(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
    for frame in recording.frames if isinstance(recording, FileScans) else ():
        # Rounded, and without -0.0, because the last bits depend on the CPU.
        pose = None if frame.pose is None else (frame.pose.round(4) + 0.0).tolist()
        digest.update(repr((pose, frame.stamp)).encode())
    return digest.hexdigest()


def compute_model_digest(settings: SegmenterSettings) -> str:
    """Hash the contents of the model files that `settings` may load."""
    paths = list(get_model_files(settings).values())
    if settings.model is None:
        paths += sorted(get_resource_path("models").glob("compact*"))
    if settings.refine == REFINER_NETWORK:
        paths.append(get_resource_path(f"models/{REFINER_NETWORK}.onnx"))
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
