"""Initialises a `SurfaceUNet` with the most important channels of a wider one."""

from typing import Any

from torch import Tensor, nn

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.networks.compact import SurfaceUNet


def prune_network(source: SurfaceUNet, target: SurfaceUNet) -> None:
    """Overwrite `target`, which has the same classes. Its extra blocks become the identity."""
    if any(new > old for new, old in zip(target.widths, source.widths, strict=True)):
        raise LidarsegError(f"cannot prune the widths {source.widths} to {target.widths}")
    old: Any = source  # `nn.ModuleList` erases the types of its items
    new: Any = target
    writers = [old.stem, *(stage[0] for stage in old.down)]
    readers = [layer[0] for layer in (*old.up[::-1], old.narrow[0])]
    skip_channels = [*map(_select_channels, readers, writers, new.widths)]
    _copy_layer(new.stem, old.stem, skip_channels[0], slice(None))
    for level, (stage, old_stage) in enumerate(zip(new.down, old.down, strict=True), 1):
        channels = skip_channels[level]
        _copy_layer(stage[0], old_stage[0], channels, skip_channels[level - 1])
        for block, old_block in zip(stage[1:], old_stage[1:], strict=False):
            first, second = old_block.body
            hidden = _select_channels(second[0], first, len(channels))
            _copy_layer(block.body[0], first, hidden, channels)
            _copy_layer(block.body[1], second, channels, hidden)
        for block in stage[len(old_stage) :]:
            nn.init.zeros_(block.body[1][1].weight)
    inputs = skip_channels[-1]
    for index, reader in enumerate([*(layer[0] for layer in old.narrow[1:]), old.head]):
        channels = skip_channels[-2 - index]
        _copy_layer(new.narrow[index], old.narrow[index], channels, inputs)
        inputs = _select_channels(reader, old.up[index], len(channels))
        _copy_layer(new.up[index], old.up[index], inputs, channels)
    new.head.load_state_dict({"weight": old.head.weight[:, inputs], "bias": old.head.bias})


def _select_channels(reader: nn.Conv2d, writer: Any, count: int) -> Tensor:
    """Return the `count` outputs of `writer`, a convolution and its norm, that weigh most."""
    norms = reader.weight.transpose(0, 1).flatten(1).norm(dim=1)
    return (norms * writer[1].weight.abs()).topk(count).indices


def _copy_layer(target: Any, source: Any, outputs: Tensor, inputs: Tensor | slice) -> None:
    target[0].load_state_dict({"weight": source[0].weight[outputs][:, inputs]})
    norm = source[1].state_dict()
    target[1].load_state_dict({key: x[outputs] if x.ndim else x for key, x in norm.items()})
