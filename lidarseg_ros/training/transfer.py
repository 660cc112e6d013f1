"""Starting from other weights, whose classes may differ."""

from pathlib import Path
from typing import cast

from safetensors.torch import load_file
from torch import nn

from lidarseg_ros.errors import LidarsegError, wrap_errors
from lidarseg_ros.model.metadata import ModelMetadata, RecurrentConfig
from lidarseg_ros.networks import build_network, get_base_network
from lidarseg_ros.networks.compact import SurfaceUNet
from lidarseg_ros.networks.rangevit import RangeViT
from lidarseg_ros.networks.serialisation import load_weights
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.pruning import prune_network


def resolve_weights(name: str) -> Path:
    """Return the file that a recipe names: a path, or `shipped`."""
    return (
        get_resource_path("models/compact.safetensors")
        if name == "shipped"
        else Path(name).expanduser()
    )


def check_same_network(path: Path, metadata: ModelMetadata, network_name: str) -> None:
    if metadata.network != network_name:
        raise LidarsegError(f"{path}: is a {metadata.network} network, not {network_name}")


def has_compatible_units(old: RecurrentConfig | None, new: RecurrentConfig | None) -> bool:
    """Return whether the weights of `old`'s units fit those of `new` at their shared sites."""
    if not (old and new):
        return False
    return old.model_copy(update=new.model_dump(include={"sites", "used_by_auto"})) == new


def load_initial_weights(name: str, network: nn.Module, metadata: ModelMetadata) -> None:
    """Copy every weight that both have. A class with an old one's name keeps that one's output.

    A wider `SurfaceUNet` is pruned first, and loses its recurrent units.
    """
    path = resolve_weights(name)
    source, source_metadata = load_weights(path)
    old_base, new_base = get_base_network(source), get_base_network(network)
    if (
        isinstance(old_base, SurfaceUNet)
        and isinstance(new_base, SurfaceUNet)
        and old_base.widths != new_base.widths
    ):
        changes = {"network": metadata.network, "options": metadata.options, "memory": None}
        source_metadata = source_metadata.model_copy(update=changes)
        source = build_network(source_metadata)
        with wrap_errors(path):
            prune_network(old_base, cast(SurfaceUNet, source))
    check_same_network(path, source_metadata, metadata.network)
    if has_compatible_units(source_metadata.memory, metadata.memory):
        units = source.get_submodule("units").state_dict()
        network.get_submodule("units").load_state_dict(units, strict=False)  # those at shared sites
    source, network = get_base_network(source), get_base_network(network)
    rows = {entry.name: row for row, entry in enumerate(source_metadata.classes)}
    state, new_state = source.state_dict(), network.state_dict()
    if source_metadata.classes != metadata.classes:
        state |= {key: value for key, value in new_state.items() if key.startswith("auxiliary.")}
    for key in ("head.weight", "head.bias"):
        for row, entry in enumerate(metadata.classes):
            if entry.name in rows:
                new_state[key][row] = state[key][rows[entry.name]]
        state[key] = new_state[key]
    with wrap_errors(f"{path}: has other options", RuntimeError):
        network.load_state_dict(state)


def load_pretrained_weights(name: str, network: nn.Module) -> None:
    """`name`: a timm ViT-S/16, on the Hugging Face hub or as a .safetensors file."""
    from huggingface_hub import hf_hub_download

    if not isinstance(network, RangeViT):
        raise LidarsegError("pretrained: only rangevit takes an image network's weights")
    with wrap_errors(f"pretrained: {name} gives no ViT-S with timm's names", Exception):
        is_file = name.endswith(".safetensors")
        path = Path(name).expanduser() if is_file else hf_hub_download(name, "model.safetensors")
        network.vit.load_timm_weights(load_file(path))
