"""Searches, sampling and sparse convolutions against brute force."""

from itertools import product

import numpy as np
import pytest
from projection import project_scan

from lidarseg_ros.geometry.voxel_keys import downsample_points
from lidarseg_ros.inference.knn import vote_pixels
from lidarseg_ros.model.metadata import KnnConfig
from lidarseg_ros.model.point_input import AGE, COLUMN, MAX_SAMPLED_POINTS, RANGE, ROW, SAMPLE, XYZ
from lidarseg_ros.networks.ops.frusta import Frusta
from lidarseg_ros.networks.ops.grouping import estimate_scene_flow, group_points
from lidarseg_ros.networks.ops.voxels import Voxels

seeds = pytest.mark.parametrize("seed", range(3))


def create_random_sites(seed, count=300, scans=1):
    random = np.random.default_rng(seed)
    sites = random.uniform(-2, 2, (count, 9)).astype(np.float32)
    sites[:, ROW], sites[:, COLUMN] = random.uniform(0, [8, 16], (count, 2)).T
    sites[:, AGE], sites[:, SAMPLE] = random.integers([scans, 2], size=(count, 2)).T
    return sites[np.argsort(sites[:, AGE])]


def get_cells(sites):
    return sites[:, [SAMPLE, ROW, COLUMN]].astype(int)


@seeds
@pytest.mark.parametrize(("size", "scale"), [(3, 1), (3, 2)])
def test_sfc_reads_the_closest_range_in_each_frustum(seed, size, scale):
    sites = create_random_sites(seed)
    fine = Frusta.from_sites(sites, 8, 16)
    input_frusta = fine if scale == 1 else fine.downsample()[1]
    source_cells = get_cells(input_frusta.sites) // [1, scale, scale] * [1, scale, scale]
    taps = input_frusta.find_tap_indices(fine, size=size, scale=scale)
    for offset, actual in zip(product([0], (-1, 0, 1), (-1, 0, 1)), taps, strict=True):
        target_cells = get_cells(sites) + offset
        target_cells[:, 2] %= 16
        is_in_frustum = (target_cells[:, None] == source_cells).all(axis=2)
        distances = np.where(
            is_in_frustum, np.abs(sites[:, None, RANGE] - input_frusta.sites[:, RANGE]), np.inf
        )
        np.testing.assert_array_equal(
            actual, np.where(is_in_frustum.any(axis=1), distances.argmin(axis=1), -1)
        )


@seeds
def test_f2ps_keeps_the_farthest_quarter_of_merged_frusta(seed):
    sites, expected = create_random_sites(seed), []
    merged = get_cells(sites) // [1, 2, 2]
    for cell in np.unique(merged, axis=0):
        members = np.flatnonzero((merged == cell).all(axis=1))
        chosen = [members[0]]
        while 4 * len(chosen) < len(members):
            distances = np.linalg.norm(sites[members, None, XYZ] - sites[chosen, XYZ], axis=2)
            chosen.append(members[distances.min(axis=1).argmax()])
        expected += chosen
    assert sorted(Frusta.from_sites(sites, 8, 16).downsample()[0]) == sorted(expected)


@seeds
def test_the_knn_vote_wraps_around(seed):
    random = np.random.default_rng(seed)
    azimuth, points = random.uniform(-np.pi, np.pi, 600), random.uniform(-1, 1, (600, 4))
    points[:, :2] = np.c_[np.cos(azimuth), np.sin(azimuth)] * random.uniform(8, 12, (600, 1))
    projected = project_scan(points, 16, 32)
    best = random.integers(4, size=16 * 32)
    actual = best[vote_pixels(projected, best, KnnConfig())]
    offsets = np.array([*product(range(-2, 3), repeat=2)])
    gaussian = np.exp(-(offsets**2).sum(axis=1) / 2)
    for pixel, distance, label in zip(
        projected.pixels, projected.spherical.range, actual, strict=True
    ):
        rows, columns = (offsets + divmod(pixel, 32)).T
        window_pixels = rows.clip(0, 15) * 32 + columns % 32
        distances = np.abs(projected.image.range[window_pixels] - distance) * (
            1 - gaussian / gaussian.sum()
        )
        (
            distances[(rows != rows.clip(0, 15)) | (projected.image.range[window_pixels] == 0)],
            distances[12],
        ) = np.inf, 0
        voters = [n for n in np.argsort(distances)[:5] if distances[n] <= 1]
        assert label == np.bincount(best[window_pixels[voters]]).argmax()


@seeds
def test_sparse_convolutions_and_their_gradients_equal_dense_convolutions(seed):
    torch = pytest.importorskip("torch")
    from lidarseg_ros.networks.sparse import Rules, SparseConv

    torch.manual_seed(seed)
    fine = Voxels.from_sites(create_random_sites(seed), 0.5)
    coarse, children, parents = fine.downsample()
    conv3d, transposed = torch.nn.functional.conv3d, torch.nn.functional.conv_transpose3d

    def get_grid_indices(level):
        half = 4 if level is fine else 2
        return level.sites[:, SAMPLE].astype(int), *(level.cells + half).T

    for source, target, taps, size, dense in [
        (fine, fine, fine.find_tap_indices(), 3, lambda x, w: conv3d(x, w, padding=1)),
        (fine, coarse, children, 2, lambda x, w: conv3d(x, w, stride=2)),
        (coarse, fine, parents, 2, lambda x, w: transposed(x, w.transpose(0, 1), stride=2)),
    ]:
        layer, x = SparseConv(3, 5, size**3), torch.randn(len(source.cells), 3, requires_grad=True)
        grid = torch.zeros(2, *[8 if source is fine else 4] * 3, 3)
        grid[get_grid_indices(source)] = x
        kernel = layer.weight.mT.unflatten(2, [size] * 3)
        expected = dense(grid.movedim(4, 1), kernel).movedim(1, 4)[get_grid_indices(target)]
        actual = layer.convolve(x, Rules(taps, x.device))
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.square().sum(), [x, layer.weight]) for y in (actual, expected))
        )


@seeds
def test_direct_grouping_widens_with_time(seed):
    sites, centres = create_random_sites(seed, scans=3), np.arange(0, 300, 7)
    actual = group_points(sites, centres, 0.8, 4, 3, 0.5).reshape(len(centres), 3, 4)
    for centre, members in zip(centres, actual, strict=True):
        distances = np.linalg.norm(sites[:, XYZ] - sites[centre, XYZ], axis=1)
        for age in range(3):
            inside = (sites[:, AGE] == age) & (sites[:, SAMPLE] == sites[centre, SAMPLE])
            inside &= distances <= 0.8 + 0.5 * abs(age - sites[centre, AGE])
            expected = [n for n in np.argsort(distances) if inside[n]][:4]
            assert members[age].tolist() == expected + [centre] * (4 - len(expected))


def test_chained_flow_follows_moving_points():
    object_points = np.array([*product(range(0, 12, 3), repeat=3)], float)
    np.testing.assert_allclose(estimate_scene_flow(object_points, object_points + 0.5), 0.5)
    sites = np.zeros((3, len(object_points), 9), np.float32)
    sites[..., AGE] = np.arange(3)[:, None]
    sites[..., XYZ] = object_points + np.arange(3)[:, None, None] * [1.2, 0, 0]
    actual = group_points(sites.reshape(-1, 9), np.arange(3 * len(object_points)), 0.1, 1, 3, None)
    np.testing.assert_array_equal(
        actual, np.tile(np.arange(3 * len(object_points)).reshape(3, -1).T, (3, 1))
    )


def test_oversized_scan_is_downsampled_to_nearby_points():
    xyz = np.random.default_rng(0).uniform(0, 2, (MAX_SAMPLED_POINTS * 2, 3))
    kept, site_of = downsample_points(xyz, 0, MAX_SAMPLED_POINTS)
    assert len(kept) <= MAX_SAMPLED_POINTS and np.abs(xyz[kept][site_of] - xyz).max() < 0.05
