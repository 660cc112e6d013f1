"""Detects a checkpoint's family, and reads its projection, classes and post-processing."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml
from torch import Tensor, nn

from lidarseg_ros.conversion import layers
from lidarseg_ros.conversion.pickles import read_checkpoint
from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.model.classes import NUSCENES, SEMANTIC_KITTI
from lidarseg_ros.model.metadata import ModelMetadata
from lidarseg_ros.networks import build_network

_BONNETAL_FILES = ("backbone", "segmentation_decoder", "segmentation_head")
_CHECKPOINT_FILES = (
    "SalsaNext",
    "SalsaNext_valid_best",
    "SENet_valid_best",
    "SENet",
)  # preferred first
_KITTI_MEANS = [12.12, 10.88, 0.23, -1.04, 0.21]
_KITTI_DEVIATIONS = [12.32, 11.47, 6.91, 0.86, 0.16]
_NUSCENES = {  # as in its training scenes
    "ground_z": -1.84,
    "intensity_levels": {0.0: 0, 0.25: 8, 0.5: 17, 0.75: 32, 0.9: 54, 0.98: 94, 0.999: 202},
}


class _CheckpointConfig(NamedTuple):
    fields: dict[str, Any]  # of `ModelMetadata`
    deviations: list[float]
    outputs: list[bool]  # whether each is a class


def import_checkpoint(path: Path, knn: bool | None = None) -> tuple[nn.Module, ModelMetadata]:
    """Return the network and its metadata. With `knn` None, the checkpoint's setting applies."""
    path = path.expanduser()
    if path.name in ("arch_cfg.yaml", "data_cfg.yaml") or path.name.startswith(_BONNETAL_FILES):
        path = path.parent
    if path.is_dir():
        path = next((path / name for name in _CHECKPOINT_FILES if (path / name).is_file()), path)
    if path.is_dir():
        config, names, weights = _read_bonnetal(path, knn)
    else:
        config, names, weights = _read_single_file(path, knn)
    with wrap_errors(path):
        metadata = ModelMetadata.model_validate(config.fields)
    network = build_network(metadata).eval()
    layers.copy_weights(network, names, weights, config.outputs, path)
    layers.set_standardisation(network, config.fields["normalisation"]["means"], config.deviations)
    return network, metadata


def _read_bonnetal(
    directory: Path, knn: bool | None
) -> tuple[_CheckpointConfig, layers.Names, dict[str, Tensor]]:
    arch, config = _read_config(directory, knn)
    with wrap_errors(f"{directory / 'arch_cfg.yaml'}: missing or invalid key", KeyError, TypeError):
        if arch["post"]["CRF"]["use"]:
            raise LidarsegError(
                f"{directory}: a CRF cannot be imported; take the model without one"
            )
        backbone = arch["backbone"]["name"]
        is_v3 = backbone == "SAC"
        if backbone in ("squeezeseg", "squeezesegV2"):
            config.fields["network"], names = (
                backbone.lower(),
                layers.list_squeezeseg_layers("V2" in backbone),
            )
        elif backbone in ("darknet", "SAC"):
            depth = arch["backbone"]["extra"]["layers"]
            config.fields["network"] = f"squeezesegv3-{depth}" if is_v3 else f"darknet{depth}"
            names = layers.list_darknet_layers(depth, is_v3)
        else:
            raise LidarsegError(f"{directory}: the backbone {backbone!r} cannot be imported")
    parts = (*_BONNETAL_FILES[:2], _BONNETAL_FILES[2] + "5" * is_v3)
    weights = {f"{p}.{key}": t for p in parts for key, t in read_checkpoint(directory / p).items()}
    return config, names, weights


def _read_single_file(
    path: Path, knn: bool | None
) -> tuple[_CheckpointConfig, layers.Names, dict[str, Tensor]]:
    content = read_checkpoint(path)
    with wrap_errors(f"{path}: holds no weights", AttributeError):
        state = content.get("state_dict", content.get("model", content))
        weights = {str(key).removeprefix("module."): tensor for key, tensor in state.items()}
    prefixes = {key.split(".")[0] for key in weights}
    if "rangevit" in prefixes:
        if knn:
            raise LidarsegError("--knn: RangeViT labels points itself")
        return _infer_rangevit_config(path, weights), layers.list_rangevit_layers(), weights
    if not prefixes & {"downCntx", "resBlock1", "conv_1", "semantic_output"}:
        raise LidarsegError(
            f"{path}: is not a checkpoint of "
            "lidar-bonnetal, SqueezeSegV3, SalsaNext, CENet or RangeViT"
        )
    arch, config = _read_config(path.parent, knn)
    if prefixes & {"downCntx", "resBlock1"}:
        config.fields["network"] = "salsanext"
        return config, layers.list_salsanext_layers(), weights
    with wrap_errors(
        f"{path.parent / 'arch_cfg.yaml'}: missing or invalid key", KeyError, TypeError
    ):
        activation = arch["train"]["act"]
    activation = activation if activation in ("Hardswish", "SiLU") else "LeakyReLU"
    config.fields.update(network="cenet", options={"activation": activation})
    return (
        config,
        layers.list_cenet_layers(),
        {k: t for k, t in weights.items() if not k.startswith("aux_head")},
    )


def _read_config(directory: Path, knn: bool | None) -> tuple[Any, _CheckpointConfig]:
    """Read arch_cfg.yaml and data_cfg.yaml, which are stored next to the weights."""
    arch, data = (_read_yaml(directory / name) for name in ("arch_cfg.yaml", "data_cfg.yaml"))
    with wrap_errors(
        f"{directory / 'data_cfg.yaml'}: missing or invalid key",
        KeyError,
        TypeError,
        AttributeError,
    ):
        outputs = [not data["learning_ignore"][n] for n in range(len(data["learning_map_inv"]))]
        classes = [_build_class(data, index) for index, used in enumerate(outputs) if used]
    with wrap_errors(f"{directory / 'arch_cfg.yaml'}: missing or invalid key", KeyError, TypeError):
        sensor, post = arch["dataset"]["sensor"], arch["post"]["KNN"]
        fields = {
            "classes": classes,
            "projection": sensor["img_prop"] | {"fov": (sensor["fov_down"], sensor["fov_up"])},
            "normalisation": {"means": [float(value) for value in sensor["img_means"]]},
        }
        if post["use"] if knn is None else knn:
            names = {"neighbours": "knn", "window": "search", "sigma": "sigma", "cutoff": "cutoff"}
            fields["knn"] = {
                field: post["params"][n] for field, n in names.items() if post["params"]
            }
        deviations = [float(value) for value in sensor["img_stds"]]
        if len(deviations) != 5 or not all(value > 0 for value in deviations):
            raise ValueError("img_stds")
        return arch, _CheckpointConfig(fields, deviations, outputs)


def _read_yaml(path: Path) -> Any:
    with wrap_errors(path, yaml.YAMLError):
        return yaml.safe_load(path.read_bytes())


def _build_class(data: Any, index: int) -> dict[str, Any]:
    label = data["learning_map_inv"][index]
    return {
        "id": label,
        "name": data["labels"][label],
        "colour": "#" + bytes(data["color_map"][label][::-1]).hex(),
        "also": [
            other for other, n in data["learning_map"].items() if n == index and other != label
        ],
    }


def _infer_rangevit_config(path: Path, weights: dict[str, Tensor]) -> _CheckpointConfig:
    """Return the authors' SemanticKITTI or nuScenes settings, since the checkpoint has none."""
    with wrap_errors(f"{path}: lacks weights", KeyError, AttributeError):
        outputs, hidden = weights["rangevit.kpclassifier.head.weight"].shape[:2]
    if outputs not in (len(SEMANTIC_KITTI) + 1, len(NUSCENES) + 1):
        raise LidarsegError(f"{path}: {outputs} outputs are neither SemanticKITTI's nor nuScenes's")
    is_kitti = outputs == len(SEMANTIC_KITTI) + 1
    projection = (
        {"fov": (-25, 3), "rows_by_order": True} if is_kitti else {"fov": (-30, 10), "height": 32}
    )
    fields = {
        "network": "rangevit",
        "options": {"hidden": hidden, "from_ahead": is_kitti},
        "classes": SEMANTIC_KITTI if is_kitti else NUSCENES,
        "projection": {"width": 2048, **projection},
        "normalisation": {"means": _KITTI_MEANS, **({} if is_kitti else _NUSCENES)},
    }
    return _CheckpointConfig(fields, _KITTI_DEVIATIONS, [False] + [True] * (outputs - 1))
