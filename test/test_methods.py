import numpy as np
import pytest

from lidarseg_ros import LidarsegError, Segmenter
from lidarseg_ros.evaluation.confusion import ConfusionMatrix
from lidarseg_ros.model.classes import SEMANTIC_KITTI, get_macro_indices
from lidarseg_ros.resources import get_resource_path
from lidarseg_ros.training.config import TrainingConfig, read_config

torch = pytest.importorskip("torch")

from lidarseg_ros.training import methods  # noqa: E402
from lidarseg_ros.training.builder import build_module  # noqa: E402
from lidarseg_ros.training.losses import compute_cross_entropy  # noqa: E402
from lidarseg_ros.training.refiner import compute_fusion_loss  # noqa: E402

MACRO = torch.tensor([0, 0, 1])
LOGITS = torch.tensor([[0.6, 0.3, 0.1], [0.5, 0.2, 0.3], [0.1, 0.1, 0.8]]).log()


def test_a_macro_probability_is_the_sum_of_its_members():
    widened = methods.widen_members(torch.eye(3), MACRO)
    loss = compute_cross_entropy(LOGITS, torch.arange(3), widened, torch.ones(3))
    assert loss == pytest.approx(-np.log([0.9, 0.7, 0.8]).mean())


def test_the_fairness_loss_is_the_shortfall_of_jains_index():
    jain = (0.6 + 0.2) ** 2 / (2 * (0.6**2 + 0.2**2))
    assert methods.compute_fairness_loss(LOGITS, torch.arange(3), MACRO) == pytest.approx(
        (1 - jain) / 2
    )


def test_prototypes_are_running_means_that_points_must_be_nearest_to():
    loss = methods.Prototypes(3, 2)
    assert loss(torch.tensor([[2.0, 0], [0, 1]]), torch.tensor([0, 1])) == 0
    wrong = loss(torch.tensor([[0.0, 1]]), torch.tensor([0]))
    torch.testing.assert_close(loss.means[0], torch.tensor([0.9, 0.1]))
    assert wrong == pytest.approx(np.hypot(0.9, 0.9) - 0 + 0.5)


def test_the_fusion_loss_pulls_an_object_together_and_pushes_its_neighbour():
    embeddings, edges = torch.tensor([[0.0], [2.0], [2.5]]), torch.tensor([[0, 1], [1, 2]])
    expected = 0.1 * 2 * 0.25**2 / 3 + 1.9**2 + 3 * 1.0**2
    assert compute_fusion_loss(embeddings, edges, torch.tensor([7, 7, 9])) == pytest.approx(
        expected
    )


def test_classes_that_are_confused_are_clustered():
    groups = np.array([0, 1, 2, 0, 1, 2, 0])
    confusion = 100 * np.eye(7) + 10 * (groups[:, None] == groups) + 0.1
    clusters = methods.cluster_classes(confusion, 3)
    np.testing.assert_array_equal(clusters[:, None] == clusters, groups[:, None] == groups)


def test_macro_scores():
    scores, truth = ConfusionMatrix(SEMANTIC_KITTI), np.array([10, 10, 18, 18, 40, 40])
    scores.add(np.ones((6, 3)), truth, np.array([10, 10, 18, 10, 40, 10]))
    names, macro = get_macro_indices(SEMANTIC_KITTI, None)
    assert scores.merge_classes(names, macro).compute_mean_iou() == pytest.approx((80 + 50) / 2)
    assert scores.compute_fairness(macro) == pytest.approx((1.5**2 / (2 * 1.25) + 1) / 2)


def build_test_module(sequence, start=None, **options):
    recipe = {"sources": [{"folders": ["08"]}], "batch_size": 2, "crop_width": 32, "steps": 2}
    torch.manual_seed(0)
    return build_module(TrainingConfig(methods=options, **recipe), sequence.parent, start)


@pytest.mark.parametrize(
    "options",
    [
        {"hierarchy": 0.05},
        {"fairness": 10},
        {"contrastive": 1},
        {"contrastive": 1, "contrastive_space": "output"},
        {"curriculum": 0.5},
    ],
)
def test_each_method_changes_the_loss(sequence, options):
    plain, changed = build_test_module(sequence), build_test_module(sequence, **options)
    batch = [*map(torch.from_numpy, plain.batches[0])]
    difference = changed.compute_loss(batch) - plain.compute_loss(batch)
    assert difference < 0 if "curriculum" in options else difference > 0


def test_organised_batches_show_their_macro_class(sequence):
    crops = build_test_module(sequence, organised_batches=True).batches
    furniture = np.flatnonzero(crops.macro == 5)
    assert all(np.isin(crops[step][1], furniture).any() for step in range(5, 40, 6))


def test_clustered_macro_classes_are_stored_with_the_model(sequence):
    groups = build_test_module(sequence, "shipped", clusters=4).metadata.macro_classes
    assert len(groups) == 4 and sum(map(len, groups.values())) == 19
    with pytest.raises(LidarsegError, match="needs a trained model"):
        build_test_module(sequence, clusters=4)


RECIPES = sorted(
    path
    for path in get_resource_path("config").glob("*.yaml")
    if path.stem not in ("params", "nav2_costmap")
)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_shipped_recipes_name_networks_that_can_be_built(path):
    from lidarseg_ros.networks import build_network

    config = read_config(path)
    with torch.device("meta"):
        for run in (config, *config.build_later_runs().values()):
            assert list(build_network(run.model).parameters())


def test_shipped_parameter_file_is_rejected_as_a_recipe():
    with pytest.raises(LidarsegError, match=r"params\.yaml.*no setting '/\*\*'"):
        read_config(get_resource_path("config/params.yaml"))


def test_segment_fusion_gives_each_instance_one_label(lidarseg, sequence, simulated, tmp_path):
    scan = simulated[0]
    points = np.r_[scan.points, np.full((1, 4), np.nan)]
    segmenter = Segmenter(refine="segment-fusion")
    result = segmenter(points)
    assert result.instance[:-1].all() and result.instance[-1] == 0
    assert len(np.unique(result.packed_labels)) == len(np.unique(result.instance))
    cars = (scan.labels >> 16)[scan.labels & 0xFFFF == 10]
    nearest_car = result.instance[:-1][scan.labels >> 16 == np.bincount(cars).argmax()]
    assert np.bincount(nearest_car).max() > 0.7 * len(nearest_car)
    for few in (points[:0], points[-1:], points[:1]):
        assert len(segmenter(few).instance) == len(few)
    output = tmp_path / "one.label"
    lidarseg(
        "segment", sequence / "velodyne/000000.bin", "-o", output, "--refine", "segment-fusion"
    )
    np.testing.assert_array_equal(np.fromfile(output, "<u4"), result.packed_labels[:-1])
    with pytest.raises(LidarsegError, match="give it as `refine`"):
        Segmenter(get_resource_path("models/segment-fusion.onnx"))


def test_segment_fusion_trains(sequence):
    config = TrainingConfig(model={"network": "segment-fusion"}, sources=[{"folders": ["08"]}])
    module = build_module(config.model_copy(update={"learning_rate": 1e-3}), sequence.parent, None)
    batch, optimiser, losses = (
        [*map(torch.from_numpy, module.batches[0])],
        module.build_optimiser(),
        [],
    )
    for _ in range(8):
        losses.append(module.compute_loss(batch))
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < 0.7 * losses[0]
