"""Torch modules, by name."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pydantic import create_model
from torch import Tensor, nn

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.model.metadata import (
    INPUT_CHANNELS,
    MOTION_CHANNELS,
    REFINER_NETWORK,
    ModelMetadata,
)
from lidarseg_ros.networks.blocks import EncoderDecoder, Network
from lidarseg_ros.networks.cenet import CENet
from lidarseg_ros.networks.compact import build_compact, build_lean
from lidarseg_ros.networks.darknet import DarkNet
from lidarseg_ros.networks.dblidarnet import DBLiDARNet
from lidarseg_ros.networks.meteornet import MeteorNet
from lidarseg_ros.networks.randlanet import RandLANet
from lidarseg_ros.networks.rangevit import RangeViT
from lidarseg_ros.networks.recurrent import Recurrent
from lidarseg_ros.networks.salsanext import SalsaNext
from lidarseg_ros.networks.segment_fusion import SegmentFusion
from lidarseg_ros.networks.sfcnet import SFCNet
from lidarseg_ros.networks.sparse_unet import SparseUNet
from lidarseg_ros.networks.spsequencenet import SpSequenceNet
from lidarseg_ros.networks.squeezeseg import SqueezeSeg
from lidarseg_ros.networks.squeezesegv2 import SqueezeSegV2
from lidarseg_ros.networks.squeezesegv3 import SqueezeSegV3
from lidarseg_ros.validation import StrictModel, format_unknown_name


class Entry(NamedTuple):
    """A network's constructor, and the image width of its paper."""

    build: Callable[..., Network]  # takes `classes`, perhaps `height`, and then its options
    columns: int = 2048  # of the paper's image


NETWORKS = {
    "lean": Entry(build_lean, 512),
    "compact": Entry(build_compact, 512),
    "squeezeseg": Entry(SqueezeSeg),
    "squeezesegv2": Entry(SqueezeSegV2),
    "squeezesegv3-21": Entry(partial(SqueezeSegV3, 21)),
    "squeezesegv3-53": Entry(partial(SqueezeSegV3, 53)),
    "darknet21": Entry(partial(DarkNet, 21)),
    "darknet53": Entry(partial(DarkNet, 53)),
    "dblidarnet": Entry(DBLiDARNet, 512),
    "salsanext": Entry(SalsaNext),
    "cenet": Entry(CENet, 512),
    "rangevit": Entry(RangeViT),
    "sfcnet": Entry(SFCNet, 1808),
    "randlanet": Entry(RandLANet, 512),
    "spsequencenet": Entry(SpSequenceNet, 512),
    "meteornet": Entry(MeteorNet, 512),
    "sparse-unet": Entry(SparseUNet, 512),
    REFINER_NETWORK: Entry(SegmentFusion, 512),
}


def build_options_model(name: str) -> type[StrictModel]:
    """The arguments of a network that have defaults."""
    if name not in NETWORKS:
        raise LidarsegError(format_unknown_name("network", name, NETWORKS))
    arguments = inspect.signature(NETWORKS[name].build).parameters.values()
    fields: dict = {
        a.name: (a.annotation, a.default) for a in arguments if a.default is not a.empty
    }
    return create_model(name, __base__=StrictModel, **fields)


def build_network(metadata: ModelMetadata) -> nn.Module:
    name, size = metadata.network, metadata.projection
    with wrap_errors(f"options of {name}"):
        arguments = dict(build_options_model(name)(**metadata.options))
    if "height" in inspect.signature(NETWORKS[name].build).parameters:
        arguments["height"] = size.height
    network = NETWORKS[name].build(len(metadata.classes), **arguments)
    check_width(network, size.width, "projection.width")
    if not metadata.memory:
        return network
    if not isinstance(network, EncoderDecoder):
        raise LidarsegError(f"memory: {name} is not an encoder and decoder of range images")
    return Recurrent(network, metadata.memory)


def check_width(network: Network, width: int, name: str) -> None:
    if width % network.width_step or width < network.min_width:
        raise LidarsegError(
            f"{name}: this network needs a multiple of {network.width_step}, "
            f"and {network.min_width} or more"
        )


def get_base_network(network: nn.Module) -> Network:
    core = network.network if isinstance(network, Recurrent) else network
    assert isinstance(core, Network)
    return core


def build_zero_inputs(network: nn.Module, metadata: ModelMetadata) -> list[Tensor]:
    """An image and, for a recurrent network, its motion and states: all zeros."""
    size = metadata.projection.height, metadata.projection.width
    like = get_base_network(network).head.weight
    inputs = [like.new_zeros(1, len(INPUT_CHANNELS), *size)]
    if isinstance(network, Recurrent):
        inputs += [
            like.new_zeros(1, len(MOTION_CHANNELS), *size),
            *network.build_zero_states(1, *size),
        ]
    return inputs
