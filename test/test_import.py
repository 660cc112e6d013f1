import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.io.scans import read_scan

torch = pytest.importorskip("torch")

from lidarseg_ros.conversion.families import import_checkpoint  # noqa: E402
from lidarseg_ros.conversion.pickles import read_checkpoint  # noqa: E402
from lidarseg_ros.networks.serialisation import save_weights  # noqa: E402

# numpy's sort breaks range ties. With another sort than AVX-512's, the authors' own code
# reproduces only 99.7% of its stored labels.
MIN_AGREEMENT = 0.999 if "avx512vl" in Path("/proc/cpuinfo").read_text() else 0.996


@pytest.fixture
def checkpoint(data, tmp_path):
    return shutil.copytree(data / "peers/bonnetal-squeezeseg", tmp_path / "peer")


def read_scan_and_labels(data, kind, frame):
    stored = data / f"peers/bonnetal-squeezeseg-output/{kind}/00000{frame}.label"
    scan = data / f"semantickitti/sequences/08/velodyne/00000{frame}.bin"
    return read_scan(scan), np.fromfile(stored, "<u4")


def assert_labels_agree(actual, expected, is_relabelled):
    assert is_relabelled.mean() < 0.03
    assert np.mean((actual == expected)[~is_relabelled]) >= MIN_AGREEMENT


def test_import_reproduces_the_authors_labels_and_handles_other_extrinsics(
    lidarseg, data, checkpoint, relabelled
):
    model = checkpoint / "model.onnx"
    assert "64 x 2048, 19 classes, with kNN" in lidarseg("import", checkpoint, "-o", model, "--knn")
    segmenter = Segmenter(model, "none", precision="float32")
    for frame in range(3):
        points, labels = read_scan_and_labels(data, "knn", frame)
        assert_labels_agree(segmenter(points).label, labels, relabelled[-1])
    segmenter.reset()
    assert np.mean(segmenter(points * [1, 1, 1, 255] + [0, 0, 1.73, 0]).label == labels) > 0.75


def test_without_knn_a_point_takes_its_own_pixel(data, checkpoint, relabelled):
    save_weights(*import_checkpoint(checkpoint), checkpoint / "model.safetensors")
    points, labels = read_scan_and_labels(data, "pixel", 0)
    segmenter = Segmenter(checkpoint / "model.safetensors", device="cpu")
    assert_labels_agree(segmenter(points).label, labels, relabelled[-1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.pop("fire45.1.squeeze.bias"), "lacks weights: backbone.fire45.1.squeeze.bias"),
        (lambda w: w.update(extra=torch.ones(1)), "unexpected weights: backbone.extra"),
        (lambda w: w.update({"conv1b.bias": torch.ones(3)}), r"conv1b.bias is \[3\], not \[64\]"),
        (lambda w: w["conv1b.bias"].fill_(np.nan), "conv1b.bias is not finite"),
    ],
)
def test_invalid_weights_are_named(checkpoint, change, cause):
    weights = read_checkpoint(checkpoint / "backbone")
    change(weights)
    torch.save(weights, checkpoint / "backbone")
    with pytest.raises(LidarsegError, match=cause):
        import_checkpoint(checkpoint)


@pytest.mark.parametrize("name", ["arch_cfg.yaml", "data_cfg.yaml", "segmentation_head"])
@pytest.mark.parametrize("content", [None, b"", b"a: b", b"\x80\x02}"])
def test_a_missing_or_broken_file_is_named(checkpoint, name, content):
    (checkpoint / name).unlink() if content is None else (checkpoint / name).write_bytes(content)
    with pytest.raises(LidarsegError, match=name):
        import_checkpoint(checkpoint)


class CallOnUnpickle:
    def __init__(self, call, path):
        self.call, self.path = call, path

    def __reduce__(self):
        return self.call, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_other_pickled_objects_are_skipped_without_execution(tmp_path, zipped):
    path, marker, weight = tmp_path / "file", tmp_path / "marker", torch.ones(2, requires_grad=True)
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([weight], 0.1), 3)
    content = {
        "w": weight,
        "schedule": schedule,
        "call": CallOnUnpickle(logging.FileHandler, str(marker)),
    }
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    assert torch.equal(read_checkpoint(path)["w"], weight)
    torch.save(
        {"call": CallOnUnpickle(os.mkdir, str(marker))}, path, _use_new_zipfile_serialization=zipped
    )
    if zipped:  # torch rejects the module `os`
        with pytest.raises(LidarsegError, match="plain weights"):
            read_checkpoint(path)
    else:
        assert type(read_checkpoint(path)["call"]).__name__ == "Placeholder"
    assert not marker.exists()


def save_legacy_checkpoint(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def test_legacy_format_preserves_dtypes_strides_and_shared_storage(tmp_path):
    matrix = torch.arange(12.0).reshape(3, 4)
    expected = {
        "transposed": matrix.T,
        "slice": matrix[1:, ::2],
        "parameter": torch.nn.Parameter(matrix + 1),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        **{name: matrix.to(getattr(torch, name)) for name in ("half", "bfloat16", "bool", "int8")},
    }
    save_legacy_checkpoint(expected, tmp_path / "weights")
    torch.testing.assert_close(read_checkpoint(tmp_path / "weights"), expected, rtol=0, atol=0)


def test_legacy_format_rejects_every_truncation(tmp_path):
    path = tmp_path / "weights"
    save_legacy_checkpoint({"weight": torch.ones(3), "bias": torch.ones(2)}, path)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(LidarsegError, match="plain weights"):
            read_checkpoint(path)
