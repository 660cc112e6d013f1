"""A training run, from a recipe to a model file."""

import filecmp
import logging
import os
import reprlib
import warnings
import zlib
from pathlib import Path
from typing import Literal

import lightning
import torch
import yaml
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.inference.torch_engine import select_torch_device
from lidarseg_ros.io.atomic import copy_atomically, remove_stale_outputs, write_atomically
from lidarseg_ros.io.overwrite import check_replaceable
from lidarseg_ros.networks import get_base_network
from lidarseg_ros.networks.compact import SurfaceUNet
from lidarseg_ros.networks.serialisation import export_onnx, load_weights
from lidarseg_ros.training.builder import build_module
from lidarseg_ros.training.config import TrainingConfig, read_stored_config
from lidarseg_ros.training.distillation import Teacher
from lidarseg_ros.training.fine_tuning import (
    FLOAT_MODEL,
    START_WEIGHTS,
    complete_recipe,
    export_models,
)
from lidarseg_ros.training.held_out import Comparison, compare_models
from lidarseg_ros.training.progress import CHECKPOINT, CheckpointCallback, ProgressBar
from lidarseg_ros.training.transfer import resolve_weights

logger = logging.getLogger(__name__)
SETTINGS = "settings.yaml"
_FINISHED = "finished"  # marks the end of a run that leaves no model.onnx
_DUMPED_KEYS = {"model", "steps", "save_every", "seed", "workers", "start_from", "then"}


def train(
    config: TrainingConfig,
    data: Path,
    output: Path,
    device: str = "auto",
    start: str | None = None,
    teacher: Teacher | None = None,
) -> list[Path]:
    """Train, or resume, in the directory `output`, then the later runs. Returns the model files.

    `start` and `teacher` are those of the parent run, unless `config` has its own.
    """
    remove_stale_outputs(output)
    config = _resolve_config(config, output)
    _check_run_directory(config, output)
    if config.teacher is not None:
        teacher = _prepare_teacher(config, data, output, device)
    if not any((output / name).exists() for name in ("model.onnx", _FINISHED)):
        _fit_model(config, data, output, device, _get_start(config, output) or start, teacher)
    models = [get_model_path(output)]
    for name, later in config.build_later_runs().items():
        logger.info("Training %s", name)
        models += train(
            later, data, output / name, device, str(output / "model.safetensors"), teacher
        )
    return models


def get_model_path(directory: Path) -> Path:
    return directory / ("model.safetensors" if (directory / _FINISHED).exists() else "model.onnx")


def compare_with_start(data: Path, output: Path, device: str) -> Comparison | None:
    """Score the finished fine-tuning run `output` and its starting model on the held-out scans."""
    config, start = read_stored_config(output / SETTINGS), output / START_WEIGHTS
    # By content, since `start_from: shipped` may name the weights of an earlier release.
    before = None if filecmp.cmp(start, resolve_weights("shipped"), shallow=False) else start
    return compare_models(config, data, before, get_model_path(output), device)


def _resolve_config(config: TrainingConfig, output: Path) -> TrainingConfig:
    """Return `config` with the defaults that follow from `start_from`, as `output` began with."""
    stored = read_stored_config(output / SETTINGS) if (output / CHECKPOINT).exists() else None
    if stored and "fine_tune" not in config.model_fields_set:
        config = config.model_copy(update={"fine_tune": stored.fine_tune})
    if config.start_from and not (config.from_scratch or config.model.options):
        source = stored.model if stored else load_weights(resolve_weights(config.start_from))[1]
        if source.network == config.model.network:
            model = config.model.model_copy(update={"options": source.options})
            config = config.model_copy(update={"model": model})
    if not config.is_fine_tuning:
        return config
    return complete_recipe(config, resolve_weights(str(_get_start(config, output))))


def _get_start(config: TrainingConfig, output: Path) -> str | None:
    """Fine-tuning resumes with the run's own copy, since `start_from` may have been replaced."""
    has_copy = (output / CHECKPOINT).exists() and (output / START_WEIGHTS).exists()
    return str(output / START_WEIGHTS) if has_copy else config.start_from


def _prepare_teacher(config: TrainingConfig, data: Path, output: Path, device: str) -> Teacher:
    if teacher_run := config.build_teacher_run():
        logger.info("Training the teacher")
        model = train(teacher_run, data, output / "teacher", device)[0]
    else:
        model = resolve_weights(str(config.teacher))
    return Teacher(model, output / "teacher_labels", device)


def _fit_model(
    config: TrainingConfig,
    data: Path,
    output: Path,
    device: str,
    start: str | None,
    teacher: Teacher | None,
) -> None:
    checkpoint, device = output / CHECKPOINT, select_torch_device(device)
    resumes = checkpoint.exists()
    if resumes:
        logger.info("Resuming from %s", checkpoint)
    lightning.seed_everything(config.seed, verbose=False)
    module = build_module(config, data, start, resumes, teacher)
    base = get_base_network(module.network)
    callback = CheckpointCallback(config, data, output, bool(base.reads and base.reads.scans > 1))

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")  # advice on options that users cannot set
    ranks, local = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    trainer = lightning.Trainer(
        accelerator=device,
        devices=local,
        num_nodes=ranks // local,
        strategy=DDPStrategy(find_unused_parameters=True) if ranks > 1 else "auto",
        use_distributed_sampler=False,
        precision=_select_precision(config, device),
        benchmark=True,  # cuDNN selects its kernels once, since image sizes are constant
        max_epochs=-(-config.steps // config.save_every),
        reload_dataloaders_every_n_epochs=1,
        logger=TensorBoardLogger(output, name="", version="curves", default_hp_metric=False),
        log_every_n_steps=min(20, config.steps),
        callbacks=[callback, ProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    if trainer.is_global_zero:
        with write_atomically(output / SETTINGS) as temporary_path:
            temporary_path.write_text(
                yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
            )
        if config.is_fine_tuning:
            copy_atomically(resolve_weights(str(start)), output / START_WEIGHTS)
    trainer.fit(module, ckpt_path=checkpoint if resumes else None, weights_only=True)
    if ranks > 1:
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in module.parameters())
        logger.info("Rank %d of %d: weights %08x", trainer.global_rank, ranks, zlib.crc32(weights))
    if trainer.is_global_zero and config.is_fine_tuning and isinstance(base, SurfaceUNet):
        export_models(module.network, module.metadata, config, data, output / "model.onnx")
    elif trainer.is_global_zero and base.exportable:
        export_onnx(module.network, module.metadata, output / "model.onnx")
    elif trainer.is_global_zero:
        (output / _FINISHED).touch()
    trainer.strategy.barrier()


def _select_precision(config: TrainingConfig, device: str) -> Literal["32-true", "bf16-mixed"]:
    if config.precision != "auto":
        return config.precision
    if device == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if has_bfloat16 else "32-true"


def _check_run_directory(config: TrainingConfig, output: Path) -> None:
    if (output / CHECKPOINT).exists():
        stored = read_stored_config(output / SETTINGS)
        for name, value in config:
            if name not in ("workers", "then") and value != (previous := getattr(stored, name)):
                raise LidarsegError(
                    f"{output}: the checkpoint has {name}={reprlib.repr(previous)}, "
                    f"the recipe has {name}={reprlib.repr(value)}; use another --output"
                )
    elif any(output.glob("model.*")) or (output / FLOAT_MODEL).exists():
        raise LidarsegError(f"{output}: already has a model; use another --output")
    else:  # a run stopped before its first checkpoint has left only its settings
        check_replaceable([output / SETTINGS, output / _FINISHED], True, _is_settings_dump)
        check_replaceable([output / START_WEIGHTS], (output / SETTINGS).exists())


def _is_settings_dump(path: Path) -> bool:
    """Return whether `_fit_model` wrote `path`: it has the default keys, as PyYAML dumps them."""
    try:
        text = path.read_text()
        settings = yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError):
        return False
    has_keys = isinstance(settings, dict) and settings.keys() >= _DUMPED_KEYS
    return has_keys and text == yaml.safe_dump(settings, sort_keys=False)
