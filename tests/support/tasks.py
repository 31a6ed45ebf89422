"""The inputs and settings of each task, for the tests that run on all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

SHORT_RUN_SETTINGS = (
    "train.steps=8",
    "train.batch_size=6",
    "train.micro_batch=1",
    "train.save_every=2",
    "train.log_every=3",
    "train.eval_every=4",
)


@dataclass(frozen=True)
class TaskCase:
    """How to test one task on its generated data. Glob patterns are relative to the root of that data.

    Attributes:
        head_prefix: The start of the state-dict keys of the last layers.
        corruptible_patterns: A glob pattern for each type of file that a test may corrupt.
        input_pattern: The glob pattern of the inputs of `predict`.
        demo_data_settings: The settings of `demo-data`.
        train_settings: Settings that enable every source of randomness in training.
        reduce_to_two_samples: Modifies a copy of the data, so that a split has two samples.
        two_sample_arguments: The arguments of `evaluate` for that split.
        evaluate_settings: Settings that shorten `evaluate`.
        labels_per_sample: The approximate number of labels in a sample; None if the task has no labels.
    """

    head_prefix: str
    corruptible_patterns: Sequence[str]
    input_pattern: str
    demo_data_settings: Sequence[str]
    train_settings: Sequence[str]
    reduce_to_two_samples: Callable[[Path], object]
    two_sample_arguments: Sequence[str] = ()
    evaluate_settings: Sequence[str] = ()
    labels_per_sample: int | None = None


def _keep_two_validation_recordings(root):
    list_path = root / "valid.txt"
    list_path.write_text("\n".join(list_path.read_text().splitlines()[:2]))


def _keep_two_validation_images(root):
    for path in sorted(root.glob("validation/*/*"))[2:]:
        path.unlink()


TASK_CASES = {
    "bevcar": TaskCase(
        head_prefix="head",
        corruptible_patterns=["samples/CAM_BACK/*.jpg", "samples/RADAR_FRONT/*.pcd"],
        input_pattern=".",
        demo_data_settings=["scenes=7"],
        train_settings=["model.dropout=0.1", "model.flips=true", "data.random_crop=true"],
        reduce_to_two_samples=lambda root: max((root / "samples/CAM_BACK").iterdir()).unlink(),
        two_sample_arguments=["--split", "val_rain", "data.only_complete=true"],
        labels_per_sample=48 * 48,
    ),
    "esr": TaskCase(
        head_prefix="tail",
        corruptible_patterns=["*.h5"],
        input_pattern="scene00[0-2].h5",
        demo_data_settings=["scenes=11"],
        train_settings=[
            "model.basech=2",
            "model.norm=BN",
            "data.augment={crop: 24, pause: 0.2, noise: 0.1, mix: 2}",
            "data.most_windows=8",
        ],
        reduce_to_two_samples=_keep_two_validation_recordings,
        evaluate_settings=["eval.scores=l1,psnr,ssim,chamfer", "data.most_windows=3"],
    ),
    "imagenet_s": TaskCase(
        head_prefix="head",
        corruptible_patterns=["validation/*/*", "train-semi-segmentation/*/*"],
        input_pattern="validation",
        demo_data_settings=["images=30"],
        train_settings=["model.drop_path=0.2", "data.jitter=0.8", "data.grey=0.2", "data.blur=0.5"],
        reduce_to_two_samples=_keep_two_validation_images,
        labels_per_sample=96 * 96,
    ),
    "minkowski": TaskCase(
        head_prefix="final",
        corruptible_patterns=["train/*.ply"],
        input_pattern="train/scene000[0-2]*",
        demo_data_settings=["rooms=13"],
        train_settings=[
            "model.crf=true",
            "model.crf_iterations=2",
            "data.augment.elastic=[[0.4,0.2]]",
            "data.voxel=0.15",
        ],
        reduce_to_two_samples=lambda root: (root / "train/scene0011_00.ply").unlink(),
        two_sample_arguments=["eval.votes=2"],
        labels_per_sample=10_000,
    ),
    "smnet": TaskCase(
        head_prefix="decoder.obj_layer",
        corruptible_patterns=["tours/*.h5", "object_point_clouds/*.h5"],
        input_pattern="tours/room00[0-2]*",
        demo_data_settings=["rooms=13"],
        train_settings=["model.memory=lstm", "data.crop=24", "data.samples=2"],
        reduce_to_two_samples=lambda root: (root / "tours/room012_0.h5").unlink(),
        labels_per_sample=5_000,
    ),
}


def get_train_arguments(task, output_directory, *extra_settings):
    """Return the script and the arguments of a short run. `task` is the task's name and the root of its data."""
    name, data_root = task
    settings = [*SHORT_RUN_SETTINGS, *TASK_CASES[name].train_settings, *extra_settings]
    return f"train/{name}.py", "--data", data_root, "--out", output_directory, *settings
