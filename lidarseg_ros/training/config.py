"""The YAML file that describes a training run."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, model_validator

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.model.metadata import REFINER_NETWORK, ModelMetadata
from lidarseg_ros.validation import StrictModel


class Source(StrictModel):
    """Directories of labelled scans, and their share of the samples."""

    folders: list[str] = Field(min_length=1)  # below the data directory; globs allowed
    weight: float = Field(1.0, gt=0)
    predicted: bool = False  # the labels are a model's, except on points with an instance id
    # For data with other ids than the model's: each id's class, or the classes that it may be.
    labels: dict[Annotated[int, Field(ge=0, lt=1 << 16)], str | list[str]] | None = None


class SimulationConfig(StrictModel):
    """Simulated scans, and their share of the samples."""

    scans: int = Field(0, ge=0)
    weight: float = Field(0.1, gt=0)
    traffic: bool = False  # only wide roads whose lanes flow or queue


Probability = Annotated[float, Field(ge=0, le=1)]
MeanCount = Annotated[float, Field(ge=0, le=100)]  # objects per 360 degrees


class AugmentationConfig(StrictModel):
    """The probability per sample of each transform, or the mean count of its objects."""

    mixing: Probability = 0.0
    sprites: MeanCount = 6.0
    obstacles: MeanCount = 0.0
    people: MeanCount = 0.0
    ego_vehicle: Probability = 0.0
    snow: Probability = 0.0
    rain: Probability = 0.0
    spray: Probability = 0.0
    wet_ground: Probability = 0.0
    rings: Probability = 0.0
    beams: Probability = 0.2
    ringless: Probability = 0.0
    stacked: Probability = 0.0
    columns: Probability = 0.0
    field_of_view: Probability = 0.0
    range_noise: Probability = 0.0
    dual_returns: Probability = 0.0
    mounting_height: Probability = 0.07
    origin_error: Probability = 0.28
    no_intensity: Probability = 0.2
    degraded: Probability = 0.0  # of each scan of a window after the first

    @model_validator(mode="after")
    def _validate_exclusive_pairs(self) -> "AugmentationConfig":
        for pair in (("snow", "rain"), ("beams", "ringless"), ("mounting_height", "origin_error")):
            if (total := sum(getattr(self, key) for key in pair)) > 1:
                raise ValueError(f"{' + '.join(pair)} is {total:g}, but must be at most 1")
        return self


class ReplayConfig(StrictModel):
    """A buffer of prepared images, from which each step cuts its crops."""

    reuse: int = Field(4, ge=1)  # steps for each newly prepared batch
    size: int = Field(2400, ge=1)  # images


class MethodsConfig(StrictModel):
    """The optional training methods of docs/experiments.md."""

    hierarchy: float = Field(0.0, ge=0)  # the weights of three further losses
    fairness: float = Field(0.0, ge=0)
    contrastive: float = Field(0.0, ge=0)
    contrastive_space: Literal["feature", "output"] = "feature"
    curriculum: float = Field(0.0, ge=0, lt=1)  # share of the steps that teach only macro classes
    organised_batches: bool = False
    clusters: int | None = Field(None, ge=2)  # macro classes to find in the confusions


class TrainingConfig(StrictModel):
    """A recipe. docs/training.md describes each key."""

    model: ModelMetadata = ModelMetadata()
    sources: tuple[Source, ...] = ()
    validation: tuple[str, ...] = ()  # directories that are scored at each checkpoint
    start_from: str | None = None  # a .safetensors file, or `shipped`
    fine_tune: bool = True  # false: `start_from` gives only the initial weights of a full training
    from_scratch: bool = False  # do not take those weights, nor in `then` the first run's
    pretrained: str | None = None  # an image ViT: a name on the Hugging Face hub, or a file
    # A model file, or the keys by which a run that is trained first differs from this one.
    teacher: str | dict[str, Any] | None = None
    methods: MethodsConfig = MethodsConfig()
    simulation: SimulationConfig = SimulationConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    paste: tuple[list[str], ...] = ()  # groups of classes whose objects are copied between scans
    hard_negatives: tuple[str, ...] = ()  # classes whose false positives are pasted too
    replay: ReplayConfig | None = None
    steps: int = Field(10_000, ge=1)
    batch_size: int = Field(8, ge=1)
    crop_width: int = Field(128, ge=32, multiple_of=16)
    learning_rate: float = Field(1e-2, gt=0)
    decay_share: float = Field(1.0, ge=0, le=1)  # of the steps; the rate is constant before them
    optimiser: Literal["muon", "adamw"] = "muon"
    weight_decay: float = Field(0.05, ge=0)
    precision: Literal["32-true", "bf16-mixed", "auto"] = "32-true"
    save_every: int = Field(500, ge=1)
    workers: int = Field(0, ge=0)
    seed: int = Field(0, ge=0)
    window: int = Field(1, ge=1, le=64)  # consecutive scans in a sample
    freeze: bool = False  # train only the recurrent units
    # Runs that start from this one's weights: the directory of each, and the keys that it changes.
    then: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], dict[str, Any]] = Field({})

    @property
    def is_fine_tuning(self) -> bool:
        return self.fine_tune and bool(self.start_from) and not self.from_scratch

    @model_validator(mode="after")
    def _check_consistency(self) -> "TrainingConfig":
        if self.model.memory and self.window < 2 and not self.is_fine_tuning:
            raise ValueError("a model with memory needs a window of 2 scans or more")
        if self.freeze and self.window < 2:
            raise ValueError("freeze trains recurrent units, which need a window of 2 or more")
        inherits_memory = self.is_fine_tuning and "memory" not in self.model.model_fields_set
        if self.freeze and not (self.model.memory or inherits_memory):
            raise ValueError("freeze leaves nothing to train in a model without memory")
        if self.batch_size % self.window:
            raise ValueError("batch_size counts scans, so it must be a multiple of window")
        if self.paste and self.window > 1:
            raise ValueError("objects cannot be pasted into windows: set paste to []")
        if self.replay and (self.window > 1 or self.methods.organised_batches):
            raise ValueError("replay mixes single scans: set it to null, or window to 1")
        if self.replay and self.is_fine_tuning:
            raise ValueError("replay is for a full training: set fine_tune to false")
        if self.model.network == REFINER_NETWORK and (self.validation or self.start_from):
            raise ValueError(f"{REFINER_NETWORK} takes neither validation nor start_from")
        if self.methods.organised_batches and self.window > 1:
            raise ValueError("organised_batches are of single scans: set window to 1")
        if (self.methods.clusters or 0) >= len(self.model.classes):
            raise ValueError("clusters must be fewer than the classes")
        if self.teacher is not None and (self.model.network == REFINER_NETWORK or not self.sources):
            raise ValueError("teacher needs sources to label, and a network that labels points")
        # Validate the other runs now, not hours later.
        self.build_later_runs()
        self.build_teacher_run()
        return self

    def build_later_runs(self) -> dict[str, "TrainingConfig"]:
        return {name: self._derive_run(f"then.{name}", keys) for name, keys in self.then.items()}

    def build_teacher_run(self) -> "TrainingConfig | None":
        return self._derive_run("teacher", self.teacher) if isinstance(self.teacher, dict) else None

    def _derive_run(self, source: str, changes: dict[str, Any]) -> "TrainingConfig":
        inherited = self.model_dump(
            exclude={"then", "teacher", "start_from", "from_scratch", "pretrained"}
        )
        inherited["fine_tune"] = False
        if self.window < 2:  # units that fine-tuning only carries over
            inherited["model"]["memory"] = None
        with wrap_errors(source, TypeError):
            return TrainingConfig.model_validate(_merge_recipes(inherited, changes))


def _merge_recipes(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys of `base`, and those within its `model`. `options` belong to one network."""
    if "model" not in changes:
        return base | changes
    old_model = base.get("model", {})
    model = old_model | changes["model"]
    if model.get("network") != old_model.get("network"):
        model["options"] = changes["model"].get("options", {})
    return base | changes | {"model": model}


def _read_recipe(path: Path, children: tuple[Path, ...] = ()) -> Any:
    """Return the keys of `path`, over those of the recipe that it `extends`."""
    with wrap_errors(path, yaml.YAMLError, TypeError):
        if path.resolve() in children:
            raise ValueError("extends itself")
        recipe = yaml.safe_load(path.read_bytes())
        if not isinstance(recipe, dict) or "extends" not in recipe:
            return recipe
        base_path = path.parent / Path(recipe.pop("extends")).expanduser()
        return _merge_recipes(dict(_read_recipe(base_path, (*children, path.resolve()))), recipe)


def read_config(path: Path) -> TrainingConfig:
    recipe = _read_recipe(path)
    with wrap_errors(path):
        return TrainingConfig.model_validate(recipe)


def read_stored_config(path: Path) -> TrainingConfig:
    """Read a run's settings. Those without the key `fine_tune` are of a run that did not."""
    config = read_config(path)
    config.fine_tune &= "fine_tune" in config.model_fields_set
    return config
