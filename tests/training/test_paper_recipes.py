"""The papers' losses and schedules, and their models from `saledge train` to an engine."""

import logging
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest
import torch

import saledge
from saledge.cli.app import main
from saledge.core.errors import InputError
from saledge.core.model_file import open_model
from saledge.media.datasets import find_samples, read_sample
from saledge.media.depth import prepare_depth
from saledge.media.frame import prepare_image
from saledge.media.resize import resize_to_square
from saledge.models import res2net
from saledge.models.weights import load_model
from saledge.training import loop
from saledge.training.augmentation.examples import read_labelled_image
from saledge.training.batches import BatchDataset
from saledge.training.losses import bidirectional, create_loss, cross_entropy
from saledge.training.recipe import BUNDLED, load_recipe
from saledge.training.state import TrainingState

SEEDED = torch.Generator().manual_seed(0)
LOGITS = 3 * torch.randn(2, 1, 8, 8, generator=SEEDED, dtype=torch.float64)
MASK = (torch.rand(2, 1, 8, 8, generator=SEEDED) > 0.7).double()


def compute_equation_3(truth, saliency, positive):
    return -(positive * truth * saliency.log() + (1 - truth) * (1 - saliency).log()).mean()


def test_the_losses_are_the_papers_equations():
    saliency = LOGITS.sigmoid()
    torch.testing.assert_close(cross_entropy(LOGITS, MASK), compute_equation_3(MASK, saliency, 1))
    loss = create_loss("bidirectional", {"positive": 2, "foreground": 0.8, "background": 0.3})
    expected = 0.8 * compute_equation_3(MASK, saliency, 2) + 0.3 * compute_equation_3(
        1 - MASK, 1 - saliency, 2
    )
    torch.testing.assert_close(loss(LOGITS, MASK), expected)


@pytest.mark.parametrize("positive", [0.5, 1, 3])
def test_with_equal_weights_the_bidirectional_loss_is_scaled_cross_entropy(positive):
    expected = (1 + positive) / 2 * cross_entropy(LOGITS, MASK)
    torch.testing.assert_close(bidirectional(LOGITS, MASK, positive=positive), expected)


def test_an_unknown_loss_weight_is_rejected():
    with pytest.raises(InputError, match="no weight 'postive': it has positive"):
        create_loss("cross_entropy", {"postive": 2})


def test_the_papers_recipes_see_whole_unaltered_photos(labelled_directory):
    samples = find_samples(labelled_directory)
    batch = BatchDataset(samples, range(len(samples)), load_recipe("mcsnet"))[0]
    for image, index in zip(batch.image, batch.sample, strict=True):
        assert np.array_equal(
            image, resize_to_square(read_labelled_image(samples[index]).image, 128)
        )


def test_the_rate_halves_at_each_plateau_and_a_stalled_run_stops(
    labelled_directory, tmp_path, monkeypatch
):
    scores, rates = iter([1, 1, 0, 2, 1, 1, 1, 1, 1]), []
    monkeypatch.setattr(loop, "validate_model", lambda *_: {"s_measure": next(scores), "mae": 0})
    train_step = TrainingState.train_step

    def record_rate(state, *arguments):
        loss = train_step(state, *arguments)
        rates.append(state.optimizer.param_groups[0]["lr"] / 1e-3)
        return loss

    monkeypatch.setattr(TrainingState, "train_step", record_rate)
    small = {"config": {"width": 0.06}, "train_sizes": ((32,),), "validation_share": 0.9}
    recipe = replace(load_recipe("mcsnet"), **small, batch_size=2, halve_after=2, stop_after=5)
    for _ in ("run", "resume"):
        best = loop.train_model(recipe, labelled_directory, tmp_path)
        assert rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.125]
    assert load_model(best)[1].provenance["steps"] == 4


@pytest.fixture(scope="module")
def data(labelled_directory, tmp_path_factory):
    """The discs and their mirror images, with depth."""
    root = tmp_path_factory.mktemp("rgbd")
    for sample in find_samples(labelled_directory):
        frame, mask = read_sample(sample)
        depth = np.where(mask, 900, 3000).astype(np.uint16)
        planes = {"images": frame.pixels, "masks": mask.astype(np.uint8), "depths": depth}
        for (directory, plane), step in product(planes.items(), (1, -1)):
            (root / directory).mkdir(exist_ok=True)
            cv2.imwrite(str(root / directory / f"{sample.name} {step}.png"), plane[:, ::step])
    return root


@pytest.fixture(
    scope="module",
    params=["mcsnet", "hanet shallow", pytest.param("hanet", marks=pytest.mark.slow)],
)
def architecture(request):
    """Export takes its time by the layer, so the quick HANet has 5 of Res2Net's 16 blocks."""
    name, _, shallow = request.param.partition(" ")
    with pytest.MonkeyPatch.context() as patch:
        # Captured logs would make PyTorch format a trace of the whole export.
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        if shallow:
            patch.setattr(res2net, "BLOCKS", (2, 1, 1, 1))
        yield name


@pytest.fixture(scope="module")
def exported(architecture, data, tmp_path_factory):
    """The paper's recipe, narrowed and shortened, through `train` and `export`."""
    directory = tmp_path_factory.mktemp(architecture)
    recipe = (BUNDLED / f"{architecture}.toml").read_text()
    for old, new in {
        "width = 1.0": "width = 0.125",
        "sizes = [64, 96,": "sizes = [32, 64] #",
        "default_size =": "default_size = 32 #",
        "train_sizes =": "train_sizes = [[32]] #",
        "batch_size =": "batch_size = 3 #",
        "learning_rate = 1e-3": "learning_rate = 5e-3",
        "rgb_attention = true": "depth_blocks = 1\npredictor_channels = 128",
    }.items():
        recipe = recipe.replace(old, new)
    (directory / "recipe.toml").write_text(recipe)
    for command in (
        ["train", directory / "recipe.toml", "--data", data, "-o", directory, "--epochs", 6],
        ["export", directory / loop.BEST_CHECKPOINT, "-o", directory / "model.onnx"],
    ):
        assert main(list(map(str, command))) == 0
    return directory / "model.onnx"


def test_the_exported_model_has_learnt_the_discs(exported, data):
    with saledge.load(exported, backend="cpu") as detector:
        pairs = [(detector(f).mask(), m) for f, m in map(read_sample, find_samples(data))]
    assert np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]) > 0.6


def test_the_loaded_module_matches_onnx_runtime(exported, data):
    model, info = load_model(exported)
    frame, _ = read_sample(find_samples(data)[0])
    inputs = (prepare_image(frame, 64), prepare_depth(frame.depth, 64))[: len(info.inputs)]
    with torch.no_grad():
        expected = 255 * model(*(torch.from_numpy(x)[None] for x in inputs))[0, 0].numpy()
    with saledge.load(exported, backend="cpu", size=64) as detector:
        assert np.abs(detector(frame).coarse - expected).max() <= 1


def test_the_cuda_back_end_gives_the_cpus_map(exported, data, torch_device):
    frame, _ = read_sample(find_samples(data)[0])
    maps = [saledge.load(exported, backend=name)(frame).map for name in ("cpu", "cuda")]
    assert cv2.absdiff(*maps).mean() < 2


@pytest.fixture(scope="module")
def ranges(exported, data):
    path = exported.with_name("ranges.json")
    command = ["calibrate", exported, data, "-o", path, "--max-drop", 0.05]
    assert main(list(map(str, command))) == 0
    return path


def test_it_calibrates_and_runs_in_int8(exported, ranges, data):
    frame, _ = read_sample(find_samples(data)[0])
    exact = saledge.load(exported, backend="cpu")(frame).map
    rounded = saledge.load(exported, backend="cpu", precision="int8", calibration=ranges)(frame).map
    assert 0 < cv2.absdiff(exact, rounded).mean() < 10


@pytest.mark.parametrize(("precision", "datatype"), [("fp16", "Half"), ("int8", "Int8")])
def test_it_builds_engines(exported, ranges, precision, datatype):
    pytest.importorskip("tensorrt_rtx")
    from saledge.compiler.engine_graph import engine_graph
    from saledge.compiler.targets import load_target
    from saledge.compiler.tensorrt.builder import build_plan

    graph = engine_graph(open_model(exported).graph, 32, precision, ranges)
    plan = build_plan(graph, load_target("rtx-40"), describe_layers=True)
    assert len(plan.data) > 0
    assert datatype in str(plan.log)
