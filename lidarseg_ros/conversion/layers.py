"""Each family's layer names, in the module order of the matching network, and weight copying."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.networks.darknet import BLOCKS

Names = Iterator[str]
_MAX_LISTED_KEYS = 4  # in an error message


def _prefix_names(parent: str, children: str) -> Names:
    return (f"{parent}.{child}" for child in children.split())


def list_squeezeseg_layers(v2: bool) -> Names:
    def list_fire_layers(name: str, up: bool = False) -> Names:
        for part in ("squeeze", *["upconv"] * up, "expand1x1", "expand3x3"):
            yield from _prefix_names(name, f"{part} {part}_bn" if v2 and part != "upconv" else part)

    gate = "squeeze squeeze_bn unsqueeze unsqueeze_bn" * v2
    yield from _prefix_names(
        "backbone", "conv1b.0 conv1b.1 conv1a.0 conv1a.1" if v2 else "conv1b conv1a.0"
    )
    yield from _prefix_names("backbone.conv1a.3", gate)
    for index in (1, 2 + v2):
        yield from list_fire_layers(f"backbone.fire23.{index}")
        yield from _prefix_names(f"backbone.fire23.{index + 1}", gate)
    for name in ("45.1", "45.2", "6789.1", "6789.2", "6789.3", "6789.4"):
        yield from list_fire_layers(f"backbone.fire{name}")
    for number in range(10, 14):
        yield from list_fire_layers(f"segmentation_decoder.firedec{number}", up=True)
    yield "segmentation_head.1"


def list_darknet_layers(layers: int, v3: bool) -> Names:
    pair = "conv1 bn1 conv2 bn2"
    adaptive = " ".join(["attention_x.0 attention_x.1", *(f"position_mlp_2.{n}" for n in "0134")])
    yield from _prefix_names("backbone", "conv1 bn1")
    for level, count in enumerate(BLOCKS[layers], 1):
        yield from _prefix_names(f"backbone.enc{level}", "conv bn" * (not v3))
        for block in range(count):
            yield from _prefix_names(
                f"backbone.enc{level}.residual_{block}", adaptive if v3 else pair
            )
        yield from _prefix_names(f"backbone.enc{level}", "conv bn" * (v3 and level < 4))
    for level in range(5, 0, -1):
        stage = f"segmentation_decoder.dec{level}"
        yield from _prefix_names(stage, "conv bn" if v3 and level > 3 else "upconv bn")
        yield from _prefix_names(f"{stage}.residual", pair)
    yield "segmentation_head5.1" if v3 else "segmentation_head.1"


def _list_salsa_block_layers(name: str, convs: int, norms: int) -> Names:
    yield from _prefix_names(name, "conv1" * (convs > norms))
    for index in range(1, norms + 1):
        yield from _prefix_names(name, f"conv{index + convs - norms} bn{index}")


def list_salsanext_layers() -> Names:
    for suffix in ("", "2", "3"):
        yield from _list_salsa_block_layers(f"downCntx{suffix}", 3, 2)
    for number in range(1, 6):
        yield from _list_salsa_block_layers(f"resBlock{number}", 5, 4)
    for number in range(1, 5):
        yield from _list_salsa_block_layers(f"upBlock{number}", 4, 4)
    yield "logits"


def list_cenet_layers() -> Names:
    for number in "123":
        yield from _prefix_names(f"conv{number}", "conv bn")
    for level, count in enumerate((3, 4, 6, 3), 1):
        for block in range(count):
            shortcut = " downsample.0 downsample.1" * (level > 1 and block == 0)
            yield from _prefix_names(f"layer{level}.{block}", "conv1 bn1 conv2 bn2" + shortcut)
    for number in "12":
        yield from _prefix_names(f"conv_{number}", "conv bn")
    yield "semantic_output"


def list_rangevit_layers() -> Names:
    for index, sizes in enumerate([(3, 2), (3, 2), (3, 2), (5, 4)]):
        yield from _list_salsa_block_layers(
            f"rangevit.encoder.patch_embed.conv_block.{index}", *sizes
        )
    yield from _prefix_names("rangevit", "encoder.patch_embed.proj_block.1 encoder")
    block = "norm1 attn.qkv attn.proj norm2 mlp.fc1 mlp.fc2"
    for index in range(12):
        yield from _prefix_names(f"rangevit.encoder.blocks.{index}", block)
    yield "rangevit.encoder.norm"
    decoder = "conv_upsample.0 conv1.0 conv1.2 conv_output.0 conv_output.2"
    yield from _prefix_names("rangevit.decoder.up_conv_block", decoder)
    yield from _prefix_names("rangevit.kpclassifier", "kpconv bn head")


def copy_weights(
    network: nn.Module,
    names: Names,
    checkpoint: Mapping[str, Tensor],
    is_class: list[bool],
    path: Path,
) -> None:
    """Copy `checkpoint` into `network`. `is_class` selects the rows of its last layer."""
    target_layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in network.state_dict().items():
        layer, _, kind = key.rpartition(".")
        if not key.startswith(("standardise", "auxiliary")) and kind != "num_batches_tracked":
            target_layers.setdefault(layer, {})[kind] = tensor
    unused = {key: t for key, t in checkpoint.items() if not key.endswith("num_batches_tracked")}
    missing, bias = [], None
    for name, (layer, tensors) in zip(names, target_layers.items(), strict=True):
        for kind, tensor in tensors.items():
            value = unused.pop(f"{name}.{kind}", None)
            if not isinstance(value, Tensor):
                missing.append(f"{name}.{kind}")
                continue
            source_shape = value.shape
            if layer == "head" and source_shape[:1] == (len(is_class),):
                value = value[is_class].flatten(1) if tensor.ndim == 2 else value[is_class]
            elif layer == "head" or not value.isfinite().all():
                raise LidarsegError(
                    f"{path}: {name}.{kind} is not finite, or has another class count"
                )
            if value.shape != tensor.shape:
                raise LidarsegError(
                    f"{path}: {name}.{kind} is {[*source_shape]}, not {[*tensor.shape]}"
                )
            tensor.copy_(value - bias if kind == "running_mean" and bias is not None else value)
        # A bias before a batch norm is folded into its running mean.
        bias = unused.pop(f"{name}.bias", None) if [*tensors] == ["weight"] else None
    for problem, keys in (("lacks", missing), ("has unexpected", [*unused])):
        if keys:
            suffix = f" and {len(keys) - _MAX_LISTED_KEYS} more" * (len(keys) > _MAX_LISTED_KEYS)
            raise LidarsegError(
                f"{path}: {problem} weights: {', '.join(keys[:_MAX_LISTED_KEYS])}{suffix}"
            )


def set_standardisation(network: nn.Module, means: list[float], deviations: list[float]) -> None:
    norm = network.get_submodule("standardise")
    assert isinstance(norm, nn.BatchNorm2d)
    norm.running_mean = torch.tensor(means)
    norm.running_var = torch.tensor(deviations) ** 2 - norm.eps
