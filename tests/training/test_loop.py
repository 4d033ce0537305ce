import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from filelock import FileLock

import saledge
from saledge.core.errors import InputError
from saledge.core.model_file import find_model
from saledge.core.model_info import ModelInfo
from saledge.media.datasets import find_samples, read_mask
from saledge.models.weights import load_average, load_model, read_tensors, write_tensors
from saledge.training import loop
from saledge.training.batches import BatchDataset
from saledge.training.labelling.masks import write_mask
from saledge.training.objective import Objective
from saledge.training.recipe import Recipe, Teacher, load_recipe
from saledge.training.start import load_initial_model
from saledge.training.state import TrainingState
from tests.core.test_stored_files import DIRECTORY as STORED_RUN

TINY = Recipe("mcsnet-lite", ((64,),), epochs=2, sizes=(64,), default_size=64, batch_size=4)
TINY_FILE = """
architecture = "mcsnet-lite"
sizes = [64, 96]
default_size = 64
train_sizes = [[64]]
epochs = 25
batch_size = 4
camera_faults = false
"""


@pytest.fixture
def recipe_file(tmp_path):
    path = tmp_path / "tiny.toml"
    path.write_text(TINY_FILE)
    return path


def test_train_then_export_gives_a_model_that_finds_the_discs(
    cli, recipe_file, labelled_directory, tmp_path
):
    trained = cli("train", recipe_file, "--data", labelled_directory, "-o", tmp_path / "run")
    assert trained.status == 0
    assert "epoch 25" in trained.err
    assert list((tmp_path / "run" / "logs").glob("events.*"))
    assert cli("export", trained.out.strip(), "-o", tmp_path / "discs.onnx").status == 0

    with saledge.load(tmp_path / "discs.onnx", backend="cpu") as detector:
        for sample in find_samples(labelled_directory):
            actual, expected = detector(sample.image).mask(), read_mask(sample.mask)
            assert (actual & expected).sum() / (actual | expected).sum() > 0.6


def test_a_run_interrupted_mid_epoch_resumes_to_identical_weights(
    labelled_directory, tmp_path, monkeypatch
):
    loop.train_model(TINY, labelled_directory, tmp_path / "uninterrupted")
    train_step = TrainingState.train_step

    def interrupt_at_step_four(state, *arguments):
        if state.progress.step == 4:
            raise KeyboardInterrupt
        return train_step(state, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
        patch.setattr(TrainingState, "train_step", interrupt_at_step_four)
        with pytest.raises(KeyboardInterrupt):
            loop.train_model(TINY, labelled_directory, tmp_path / "resumed")
    assert load_model(tmp_path / "resumed" / loop.LAST_CHECKPOINT)[1].provenance["steps"] == 4
    loop.train_model(TINY, labelled_directory, tmp_path / "resumed")

    expected, actual = (
        read_tensors(tmp_path / run / loop.LAST_CHECKPOINT) for run in ("uninterrupted", "resumed")
    )
    assert actual[1] == expected[1]
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0)


def test_a_directory_with_another_run_is_not_modified(labelled_directory, tmp_path):
    best = loop.train_model(replace(TINY, epochs=1), labelled_directory, tmp_path)
    before = best.read_bytes()
    with pytest.raises(InputError, match="differs in seed"):
        loop.train_model(replace(TINY, seed=1), labelled_directory, tmp_path)
    (tmp_path / loop.LAST_CHECKPOINT).unlink()
    with pytest.raises(InputError, match="another run"):
        loop.train_model(TINY, labelled_directory, tmp_path)
    assert best.read_bytes() == before


def test_a_run_stored_in_format_1_resumes(labelled_directory, tmp_path):
    shutil.copy(STORED_RUN / loop.LAST_CHECKPOINT, tmp_path)
    recipe = replace(load_recipe(str(STORED_RUN / "recipe.toml")), epochs=2)
    loop.train_model(recipe, labelled_directory, tmp_path)
    checkpoints = [path / loop.LAST_CHECKPOINT for path in (STORED_RUN, tmp_path)]
    provenance = load_average(checkpoints)[1].provenance
    assert (provenance["steps"], provenance["averaged_with"]) == (6, [3])
    assert read_tensors(checkpoints[1])[0]["optimizer/model.head.weight/step"] == 6


def test_a_run_from_before_a_setting_existed_resumes(labelled_directory, tmp_path):
    loop.train_model(replace(TINY, epochs=1), labelled_directory, tmp_path)
    tensors, metadata = read_tensors(tmp_path / loop.LAST_CHECKPOINT)
    info = ModelInfo.from_metadata(metadata, "")
    for key in (
        "temperature",
        "seamless_share",
        "murky_share",
        "extra_repeats",
        "doubt",
        "least_crop",
    ):
        del info.provenance["recipe"][key]
    write_tensors(
        tmp_path / loop.LAST_CHECKPOINT,
        tensors,
        metadata | replace(info, format_version=1).to_metadata(),
    )
    older = shutil.copy(tmp_path / loop.LAST_CHECKPOINT, tmp_path / "older.safetensors")
    for _ in range(2):  # The second call reads the version 2 checkpoint that the first wrote.
        loop.train_model(replace(TINY, temperature=2), labelled_directory, tmp_path)
    assert load_average([older, tmp_path / loop.LAST_CHECKPOINT])[1].provenance[
        "averaged_with"
    ] == [3]
    provenance = load_model(tmp_path / loop.LAST_CHECKPOINT)[1].provenance
    assert (provenance["steps"], provenance["recipe"]["temperature"]) == (6, 1)


def test_with_doubt_an_uncertain_label_has_no_gradient(labelled_directory):
    batch = BatchDataset(find_samples(labelled_directory), range(12), TINY)[0]
    model = load_model(find_model("mcsnet-lite"))[0]

    def compute_gradient(level, doubt):
        model.zero_grad()
        objective = Objective(model, replace(TINY, doubt=doubt), None)
        objective(batch._replace(mask=torch.full_like(batch.mask, level))).backward()
        return model.head.weight.grad.clone()

    assert not compute_gradient(180, doubt=0.3).any()
    assert compute_gradient(180, doubt=0).any()
    torch.testing.assert_close(compute_gradient(220, doubt=0.3), compute_gradient(255, doubt=0))


def test_doubling_the_temperature_and_the_logits_keeps_the_loss(labelled_directory):
    batch = BatchDataset(find_samples(labelled_directory), range(12), TINY)[0]
    model = load_model(find_model("mcsnet-lite"))[0]
    with torch.no_grad():
        plain = Objective(model, TINY, None)(batch)
        for parameter in (*model.head.parameters(), *model.sides.parameters()):
            parameter *= 2
        torch.testing.assert_close(
            Objective(model, replace(TINY, temperature=2), None)(batch), plain
        )


def test_fine_tuning_keeps_frozen_weights_and_records_its_parent(labelled_directory, tmp_path):
    recipe = replace(load_recipe("fine-tune"), epochs=1, train_sizes=((64,),))
    tuned, info = load_model(loop.train_model(recipe, labelled_directory, tmp_path))
    bundled, parent = load_model(find_model("mcsnet-lite"))
    torch.testing.assert_close(tuned.backbone.stem.state_dict(), bundled.backbone.stem.state_dict())
    assert 0 < (tuned.head.weight - bundled.head.weight).abs().max() < 0.01
    assert info.provenance["parent"] == parent.provenance
    assert (info.sizes, info.default_size) == (parent.sizes, parent.default_size)


def test_a_fine_tuned_model_averages_with_its_parent_but_no_unrelated_model(
    labelled_directory, tmp_path
):
    recipe = replace(load_recipe("fine-tune"), epochs=1, train_sizes=((64,),))
    paths = [
        find_model("mcsnet-lite"),
        loop.train_model(recipe, labelled_directory, tmp_path / "tuned"),
    ]
    parent, tuned = (load_model(path)[0].state_dict() for path in paths)
    mean = load_average(paths)[0].state_dict()
    for name in ("head.weight", "refine.0.first.norm.running_mean"):
        assert not parent[name].equal(tuned[name])
        torch.testing.assert_close(mean[name], (parent[name] + tuned[name]) / 2)
    unrelated = loop.train_model(replace(TINY, epochs=1), labelled_directory, tmp_path / "other")
    with pytest.raises(saledge.ModelError, match="cannot average"):
        load_average([unrelated, paths[1]])


def test_fine_tuning_with_depth_trains_every_weight_that_is_not_frozen(
    rgbd_pairs, labelled_directory
):
    """torchrun's processes would wait for the gradient of one that is left out."""
    shutil.copytree(labelled_directory / "DUTS-TR-Mask", rgbd_pairs / "masks")
    recipe = replace(load_recipe("fine-tune-rgbd"), train_sizes=((64,),))
    objective = Objective(
        load_initial_model(recipe, rgbd_pairs / loop.LAST_CHECKPOINT)[0], recipe, None
    )
    objective(BatchDataset(find_samples(rgbd_pairs), range(12), recipe)[0]).backward()
    assert [n for n, p in objective.named_parameters() if p.requires_grad and p.grad is None] == []


def test_a_setting_that_the_parent_contradicts_is_named(tmp_path):
    recipe = replace(load_recipe("fine-tune-rgbd"), config={"branch": "features"})
    with pytest.raises(InputError, match="in branch: 'features', not 'layers'; use a recipe"):
        load_initial_model(recipe, tmp_path / loop.LAST_CHECKPOINT)


def test_teacher_features_are_cached_and_its_path_is_redacted(
    teacher, labelled_directory, tmp_path
):
    recipe = replace(TINY, epochs=1, teacher=Teacher(str(teacher), ("context",)))
    loop.train_model(recipe, labelled_directory, tmp_path / "run")
    head = read_tensors(tmp_path / "run" / loop.LAST_CHECKPOINT)[0][
        "live/distillation.heads.0.weight"
    ]

    (teacher / "model.safetensors").unlink()
    loop.train_model(replace(recipe, epochs=2), labelled_directory, tmp_path / "run")
    tensors, metadata = read_tensors(tmp_path / "run" / loop.LAST_CHECKPOINT)
    assert not torch.equal(tensors["live/distillation.heads.0.weight"], head)
    assert str(tmp_path) not in str(metadata)


def test_two_processes_under_torchrun_share_each_batch(recipe_file, labelled_directory, tmp_path):
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["train", recipe_file, "--data", labelled_directory, "-o", tmp_path, "--epochs", "2"]
    finished = subprocess.run(
        [sys.executable, "-m", *launcher, *loopback, "-m", "saledge", *command],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("epoch 2:") == 1
    assert load_model(tmp_path / loop.LAST_CHECKPOINT)[1].provenance["steps"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frozen": ("backbone.stme",)}, "matches no module"),
        ({"default_size": None}, "without start_from requires sizes and default_size"),
        ({"loss": "dice"}, "no loss 'dice'"),
        ({"architecture": "u2net"}, "no architecture"),
        ({"config": {"width": 3}}, "did you mean 'widths'"),
        ({"teacher": Teacher("/no/such/teacher", ("context",))}, "cannot load the teacher"),
        ({"exclude": tuple(f"{index:02}" for index in range(10))}, "at least 3"),
    ],
)
def test_an_invalid_recipe_is_rejected_before_anything_is_written(
    change, message, labelled_directory, tmp_path
):
    with pytest.raises(saledge.SaledgeError, match=message):
        loop.train_model(replace(TINY, **change), labelled_directory, tmp_path / "run")
    assert not list(tmp_path.glob("run/[!.]*"))


def test_a_damaged_image_is_reported_before_the_first_step(labelled_directory, tmp_path):
    data = shutil.copytree(labelled_directory, tmp_path / "data")
    (data / "DUTS-TR-Image" / "07.jpg").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"07\.jpg"):
        loop.train_model(TINY, data, tmp_path / "run")
    assert not (tmp_path / "run" / loop.LAST_CHECKPOINT).exists()


def test_a_locked_directory_rejects_a_second_run(labelled_directory, tmp_path):
    with (
        FileLock(tmp_path / loop.LOCK_FILE),
        pytest.raises(InputError, match="another run is training"),
    ):
        loop.train_model(TINY, labelled_directory, tmp_path)


def test_a_run_resumes_without_the_model_that_it_started_from(labelled_directory, tmp_path):
    start = shutil.copy(find_model("mcsnet-lite"), tmp_path / "start.onnx")
    recipe = replace(TINY, epochs=1, start_from=str(start))
    parent = load_model(loop.train_model(recipe, labelled_directory, tmp_path))[1].provenance[
        "parent"
    ]
    start.unlink()
    loop.train_model(replace(recipe, epochs=2), labelled_directory, tmp_path)
    provenance = load_model(tmp_path / loop.LAST_CHECKPOINT)[1].provenance
    assert (provenance["steps"], provenance["parent"]) == (6, parent)


def test_validation_thresholds_a_soft_mask(labelled_directory, tmp_path):
    sample, (model, _) = find_samples(labelled_directory)[0], load_model(find_model("mcsnet-lite"))
    write_mask(tmp_path / "soft.png", (read_mask(sample.mask) * 200 + 20).astype("uint8"))
    soft = replace(sample, mask=tmp_path / "soft.png")
    assert loop.validate_model(model, [soft], 64) == loop.validate_model(model, [sample], 64)
