import shutil

import numpy as np
import pytest

from lidarseg_ros import LidarsegError
from lidarseg_ros.model.classes import SEMANTIC_KITTI, UNLABELLED, get_class_indices
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import TrainingConfig
from lidarseg_ros.training.sources import ScanPool
from lidarseg_ros.training.targets import NOISY_FLAG, encode_soft_targets, get_target_rows

torch = pytest.importorskip("torch")

from lidarseg_ros.networks.ops import voxel_pyramid  # noqa: E402
from lidarseg_ros.networks.sparse import Rules  # noqa: E402
from lidarseg_ros.training.distillation import Teacher, pool_static_points  # noqa: E402
from lidarseg_ros.training.losses import compute_cross_entropy  # noqa: E402
from lidarseg_ros.training.run import train  # noqa: E402

NAMES = [entry.name for entry in SEMANTIC_KITTI]
PROBABILITIES = torch.tensor([[0.5, 0.3, 0.2]])


def compute_loss(targets):
    targets = torch.as_tensor(targets)
    return compute_cross_entropy(PROBABILITIES.log(), targets, torch.eye(3), torch.ones(3))


def test_soft_target_weights_its_two_best_classes():
    targets = encode_soft_targets(np.float32([[0.05, 0.3, 0.6], [0, 0, 0]]))
    assert get_target_rows(targets).tolist() == [2, UNLABELLED]
    assert compute_loss(targets[:1]) == pytest.approx(-(2 * np.log(0.2) + np.log(0.3)) / 3)


def test_noisy_target_has_bounded_loss():
    assert compute_loss([2]) == pytest.approx(-np.log(0.2))
    assert compute_loss([2 | NOISY_FLAG]) == pytest.approx((1 - 0.2**0.4) / 0.4)


def test_pooling_corrects_distant_view_and_skips_road_users():
    road, sidewalk, car = (
        np.eye(19, dtype="f4")[NAMES.index(n)] for n in ("road", "sidewalk", "car")
    )
    near_pose = np.eye(4) + 38 * np.eye(4, k=3)
    clouds = [np.float32([[40.1, 0.1, 0.1, 0]] * 2), np.float32([[2.1, 0.1, 0.1, 0]])]
    probabilities = [np.array([0.6 * sidewalk + 0.4 * road, car]), road[None]]
    far, near = pool_static_points(clouds, [np.eye(4), near_pose], probabilities, SEMANTIC_KITTI)
    assert far[0].argmax() == near[0].argmax() == road.argmax()
    np.testing.assert_array_equal(far[1], car)
    assert near[0] @ car == 0


@pytest.mark.parametrize("predicted", [True, False])
def test_teacher_replaces_predicted_labels_and_keeps_true_ones(sequence, simulated, predicted):
    for path in sorted(sequence.glob("labels/*"))[1:]:
        path.unlink()
    labels = np.full(len(simulated[0].labels), 81, "<u4")
    labels[::2] = 0
    labels.tofile(sequence / "labels/000000.label")
    config = TrainingConfig(sources=[{"folders": ["08"], "predicted": predicted}])
    pool = ScanPool(config, sequence.parent, with_poses=True)
    teacher = Teacher(get_resource_path("models/compact.onnx"), sequence / "cache", "cpu")
    (scan,) = teacher.label_scans(pool.recorded_scans, SEMANTIC_KITTI, pool.targets.members)
    rows = get_target_rows(scan.read_scan().targets)
    is_correct = rows == get_class_indices(simulated[0].labels, SEMANTIC_KITTI)
    assert is_correct[::2].mean() > 0.8
    assert is_correct[1::2].mean() > 0.8 if predicted else (rows[1::2] == 18).all()


def test_recipe_trains_its_teacher_first(sequence, tmp_path):
    for path in sorted(sequence.glob("labels/*"))[1:]:
        path.unlink()
    model = {
        "network": "sfcnet",
        "options": {"width": 8},
        "projection": {"height": 16, "width": 64},
    }
    recipe = {"sources": [{"folders": ["08"]}], "batch_size": 1, "crop_width": 32, "steps": 1}
    config = TrainingConfig(model=model, teacher={"seed": 1}, then={"next": {}}, **recipe)
    assert all(path.is_file() for path in train(config, sequence.parent, tmp_path / "run", "cpu"))
    assert (tmp_path / "run/teacher/model.safetensors").is_file()
    assert len(list(tmp_path.glob("run/**/teacher_labels/*.npy"))) == 1


def test_sequence_without_poses_is_registered(sequence, simulated):
    (sequence / "poses.txt").unlink()
    pool = ScanPool(TrainingConfig(sources=[{"folders": ["08"]}]), sequence.parent, scans_read=2)
    expected = np.linalg.inv(simulated[0].pose) @ simulated[-1].pose
    np.testing.assert_allclose(pool.recorded_scans[-1].pose, expected, atol=0.15)


def test_temporal_point_network_refuses_unrelated_scans(sequence):
    np.savetxt(sequence / "times.txt", np.arange(5))
    with pytest.raises(LidarsegError, match="needs 2 consecutive scans"):
        ScanPool(TrainingConfig(sources=[{"folders": ["08"]}]), sequence.parent, scans_read=2)


def build_kernel_maps(device):
    generator = torch.Generator().manual_seed(0)
    cells = torch.randint(-6, 6, (900, 3), generator=generator).unique(dim=0).to(device)
    keys = voxel_pyramid.pack_keys(torch.zeros_like(cells[:, 0]), cells)
    return cells, voxel_pyramid.build_neighbour_map(keys), voxel_pyramid.downsample_keys(keys)[1]


def test_sparse_convolution_equals_dense_one():
    cells, neighbours, down = build_kernel_maps("cpu")
    x, grid = torch.randn(len(cells), 4), torch.zeros(4, 12, 12, 12)
    grid[(slice(None), *(cells + 6).T)] = x.T
    for kernel_map, size, stride in ((neighbours, 3, 1), (down, 2, 2)):
        weight = torch.randn(5, 4, size, size, size)
        dense = torch.nn.functional.conv3d(grid, weight, stride=stride, padding=size % 2)
        expected = dense[(slice(None), *((cells + 6) // stride).unique(dim=0).T)].T
        actual = Rules(kernel_map.inputs.numpy(), x.device).convolve(x, weight.flatten(2).mT)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no NVIDIA GPU")
def test_triton_convolution_equals_reference():
    from lidarseg_ros.networks.ops.triton_conv import TritonRules

    cells, *kernel_maps = build_kernel_maps("cuda")
    for kernel_map in kernel_maps:
        x = torch.randn(len(cells), 32, device="cuda", requires_grad=True)
        weight = torch.randn(64, len(kernel_map.inputs), 32, device="cuda", requires_grad=True)
        expected = Rules(kernel_map.inputs.cpu().numpy(), x.device).convolve(x, weight)
        actual = TritonRules(kernel_map).convolve(x.half(), weight.half()).float()
        upstream = torch.randn_like(expected)
        results = [(y, *torch.autograd.grad(y, [x, weight], upstream)) for y in (actual, expected)]
        torch.testing.assert_close(*results, atol=0.1, rtol=0.01)
