"""Pins the layer of our networks that receives each tensor of a peer's checkpoint.

The importer pairs layers by module order. Each line of peer_layouts/NETWORK.txt holds the peer's
layer name, our layer name and the peer's tensor shapes. The tables are those of release 0.2.0,
whose imports gave the logits of the authors' code. Never regenerate them from the importer.
"""

from pathlib import Path

import pytest
import yaml

torch = pytest.importorskip("torch")

from lidarseg_ros.conversion.families import import_checkpoint  # noqa: E402
from lidarseg_ros.conversion.pickles import read_checkpoint  # noqa: E402

BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
BACKBONES = {  # the families that store one file per part
    "squeezeseg": {"name": "squeezeseg"},
    "squeezesegv2": {"name": "squeezesegV2"},
    "darknet21": {"name": "darknet", "extra": {"layers": 21}},
    "darknet53": {"name": "darknet", "extra": {"layers": 53}},
    "squeezesegv3-21": {"name": "SAC", "extra": {"layers": 21}},
    "squeezesegv3-53": {"name": "SAC", "extra": {"layers": 53}},
}
SENSOR = {
    "fov_up": 3,
    "fov_down": -25,
    "img_prop": {"width": 2048, "height": 64},
    "img_means": [0] * 5,
    "img_stds": [1] * 5,
}
DATA_CONFIG = {
    "labels": {index: f"class{index}" for index in range(20)},
    "color_map": {index: [index] * 3 for index in range(20)},
    "learning_map": {index: index for index in range(20)},
    "learning_map_inv": {index: index for index in range(20)},
    "learning_ignore": {index: index == 0 for index in range(20)},
}


def read_layout(network_name):
    """Yield (peer's key, our key, peer's shape) for each tensor."""
    path = Path(__file__).with_name("peer_layouts") / f"{network_name}.txt"
    for peer_layer, layer, *fields in map(str.split, path.read_text().splitlines()):
        for kind, dimensions in (field.split("=") for field in fields):
            shape = [int(size) for size in dimensions.split("x")]
            for name in BATCH_NORM_TENSORS if kind == "batch_norm" else [kind]:
                yield f"{peer_layer}.{name}", f"{layer}.{name}", shape


def create_weights(network_name):
    """Each tensor has its own value, and the head one per class. Zero strides keep files small."""
    weights = {}
    for index, (peer_key, key, shape) in enumerate(read_layout(network_name), 1):
        values = index + torch.arange(20 if key.startswith("head.") else 1) / 32
        weights[peer_key] = values.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
    return weights


def write_checkpoint(directory, network_name, weights):
    """Save `weights` in the family's file layout, and return the path to import."""
    architecture = {
        "backbone": BACKBONES.get(network_name),
        "dataset": {"sensor": SENSOR},
        "post": {"CRF": {"use": False}, "KNN": {"use": False}},
        "train": {"act": "SiLU"},
    }
    (directory / "arch_cfg.yaml").write_text(yaml.safe_dump(architecture))
    (directory / "data_cfg.yaml").write_text(yaml.safe_dump(DATA_CONFIG))
    files = {}
    if network_name in BACKBONES:
        for key, tensor in weights.items():
            part, _, name = key.partition(".")
            files.setdefault(part, {})[name] = tensor
    elif network_name == "salsanext":
        files["SalsaNext"] = {"state_dict": {f"module.{k}": t for k, t in weights.items()}}
    elif network_name == "cenet":
        files["SENet_valid_best"] = {"state_dict": weights | {"aux_head1.weight": torch.ones(1)}}
    else:
        torch.save({"model": weights}, directory / "model.pth")
        return directory / "model.pth"
    for name, content in files.items():
        torch.save(content, directory / name, _use_new_zipfile_serialization=name.startswith("SE"))
    return directory


@pytest.mark.parametrize("network_name", [*BACKBONES, "salsanext", "cenet", "rangevit"])
def test_each_tensor_is_imported_into_its_pinned_layer(tmp_path, network_name):
    weights = create_weights(network_name)
    network, metadata = import_checkpoint(write_checkpoint(tmp_path, network_name, weights))
    assert metadata.network == network_name and len(metadata.classes) == 19
    assert network_name != "cenet" or metadata.options == {"activation": "SiLU"}
    state = network.state_dict()
    for peer_key, key, _ in read_layout(network_name):
        expected = weights[peer_key]
        if key.startswith("head."):  # output 0 is "unlabelled"
            expected = expected[1:].reshape(state[key].shape)
        assert torch.equal(state[key], expected), f"{key} did not receive {peer_key}"


def test_convolution_bias_is_folded_into_the_following_batch_norm(tmp_path):
    weights = create_weights("squeezesegv2") | {"backbone.conv1b.0.bias": torch.full([64], 0.25)}
    network, _ = import_checkpoint(write_checkpoint(tmp_path, "squeezesegv2", weights))
    peer_key = "backbone.conv1b.1.running_mean"
    key = next(key for name, key, _ in read_layout("squeezesegv2") if name == peer_key)
    assert torch.equal(network.state_dict()[key], weights[peer_key] - 0.25)


def test_squeezeseg_layout_matches_the_published_checkpoint(data):
    shapes = {
        f"{part}.{key}": list(tensor.shape)
        for part in ("backbone", "segmentation_decoder", "segmentation_head")
        for key, tensor in read_checkpoint(data / "peers/bonnetal-squeezeseg" / part).items()
    }
    assert shapes == {peer_key: shape for peer_key, _, shape in read_layout("squeezeseg")}
