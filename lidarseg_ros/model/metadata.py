"""The schema of the metadata that every model file holds."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.model.classes import CLASS_LISTS, SEMANTIC_KITTI, SemanticClass, get_macro_indices
from lidarseg_ros.validation import StrictModel

FORMAT_VERSION = 1
METADATA_KEY = "lidarseg"
REFINER_NETWORK = "segment-fusion"  # embeds segments, where the other networks label points
INPUT_CHANNELS = ("range", "x", "y", "z", "intensity", "hit")
MOTION_CHANNELS = ("columns", "rows", "matched")  # the second input of a recurrent network


class ProjectionConfig(StrictModel):
    """The range image. Columns span 360 degrees; rows span `fov`, or the beams of each scan."""

    height: int = Field(64, ge=16, le=512, multiple_of=16)
    width: int = Field(512, ge=16, le=8192, multiple_of=16)
    fov: tuple[float, float] | None = None  # bottom and top, in degrees
    rows_by_order: bool = False  # with `fov`: a row for each beam, as KITTI's files list them

    @field_validator("fov")
    @classmethod
    def _check_fov(cls, fov: tuple[float, float] | None) -> tuple[float, float] | None:
        if fov and not -90 <= fov[0] < fov[1] <= 90:
            raise ValueError("give the bottom and then the top, from -90 to 90 degrees")
        return fov


class KnnConfig(StrictModel):
    """RangeNet++'s kNN vote, which transfers labels from pixels to points."""

    neighbours: int = Field(5, ge=1, le=64)
    window: Literal[3, 5, 7, 9, 11, 13, 15] = 5
    sigma: float = Field(1.0, gt=0)
    cutoff: float = Field(1.0, ge=0)  # metres; 0 is none


class NormalisationConfig(StrictModel):
    """The ground's z in metres, and the intensity at each quantile. Defaults are KITTI's."""

    ground_z: float = -1.73
    intensity_levels: dict[Annotated[float, Field(ge=0, le=1)], float] = Field(
        {0.0: 0.0, 0.25: 0.22, 0.5: 0.3, 0.75: 0.37, 0.9: 0.45, 0.98: 0.59, 0.999: 0.9},
        min_length=2,
    )
    means: tuple[float, float, float, float, float] | None = None  # of a published checkpoint


class RecurrentConfig(StrictModel):
    """The type of the recurrent units, and the feature maps (`sites`) that they are attached to."""

    unit: Literal["coupled", "convlstm", "lstm", "stack"] = "coupled"
    sites: tuple[str, ...] = Field(("skip2", "skip3", "skip4", "bottleneck"), min_length=1)
    hidden: int = Field(16, ge=1, le=1024)
    aligned: bool = True  # whether their state is warped by the sensor's motion
    used_by_auto: bool = True  # False where the Bayes filter alone measures better


class ModelMetadata(StrictModel):
    """Everything needed to build a network, prepare its input and interpret its output."""

    format_version: int = FORMAT_VERSION
    network: str = "compact"
    options: dict[str, bool | int | float | str] = Field({})  # of that network
    classes: tuple[SemanticClass, ...] = Field(SEMANTIC_KITTI, min_length=2)
    projection: ProjectionConfig = ProjectionConfig()
    normalisation: NormalisationConfig = NormalisationConfig()
    memory: RecurrentConfig | None = None
    knn: KnnConfig | None = None
    macro_classes: dict[str, tuple[str, ...]] | None = None  # groups of the classes, by name
    temperature: float = Field(1.0, gt=0)  # divides the logits, to calibrate `probability`

    @field_validator("classes", mode="before")
    @classmethod
    def _resolve_class_list(cls, classes: object) -> object:
        if isinstance(classes, str) and classes not in CLASS_LISTS:
            raise ValueError(f"give a list of classes, or one of: {', '.join(CLASS_LISTS)}")
        return CLASS_LISTS[classes] if isinstance(classes, str) else classes

    @field_validator("classes")
    @classmethod
    def _check_classes_unique(cls, classes: tuple[SemanticClass, ...]) -> tuple[SemanticClass, ...]:
        ids = [label for entry in classes for label in (entry.id, *entry.also)]
        for value, count in Counter([*ids, *(entry.name for entry in classes)]).most_common(1):
            if count > 1:
                raise ValueError(f"{value!r} is in two classes")
        return classes

    @model_validator(mode="after")
    def _check_macro_classes(self) -> "ModelMetadata":
        get_macro_indices(self.classes, self.macro_classes)
        return self

    @property
    def is_imported(self) -> bool:
        """Whether the model follows its publishers' pipeline, which only those with `fov` do.

        It then gets their fixed projection from KITTI's origin, and each point takes the label of
        its own pixel.
        """
        return self.projection.fov is not None

    def check_is_segmentation_model(self, path: Path) -> None:
        if self.network == REFINER_NETWORK:
            raise LidarsegError(f"{path}: refines another model's labels; give it as `refine`")

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: self.model_dump_json()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], path: Path) -> "ModelMetadata":
        if METADATA_KEY not in metadata:
            raise LidarsegError(
                f"{path}: not a lidarseg model: it has no `{METADATA_KEY}` metadata"
            )
        with wrap_errors(path, KeyError, TypeError):
            fields = json.loads(metadata[METADATA_KEY])
            if fields["format_version"] > FORMAT_VERSION:
                raise LidarsegError(
                    f"{path}: model format {fields['format_version']} needs a newer lidarseg_ros"
                )
            return cls.model_validate(fields)
