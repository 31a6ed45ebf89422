"""Times BEVCar, each case in its own process, optionally next to another implementation.

    python benchmarks/bevcar.py [CASE ...] [--peer COMMAND] [--data NUSCENES]

Weights and inputs are those of the recordings, so that both implementations can do the same work.
"""

from typing import NamedTuple

import torch
from side_by_side import run_benchmark_cases

from segwright.common.allocator import reuse_freed_memory
from segwright.evaluate.bevcar.datasets import open_split
from segwright.models import load
from segwright.models.bevcar.losses import compute_unweighted_losses
from segwright.train.recipes.bevcar import RECIPES
from support.recorded import create_model_inputs, load_recording, load_targets, write_upstream_checkpoint


class Case(NamedTuple):
    recording_name: str | None
    image_size: tuple[int, int]
    repeat_count: int


VARIANTS = ("cam_only", "simple_lift_fuse", "simplebev_map", "variant_vits", "variant_res50")
CASES = {
    "forward-dinov2": Case("bevcar", (448, 896), 2),
    "forward-resnet": Case("bevcar_resnet", (448, 896), 2),
    **{f"forward-{name}": Case(name, (448, 896), 1) for name in VARIANTS},
    "train": Case("bevcar", (224, 448), 2),
    "train-3-layers": Case("bevcar", (224, 448), 2),
    "train-published-size": Case("bevcar", (448, 896), 1),
    "load": Case(None, (448, 896), 31),
}


def write_case_files(case_name, directory, _nuscenes_root):
    if CASES[case_name].recording_name:
        write_upstream_checkpoint(CASES[case_name].recording_name, directory)


def create_timed_function(case_name, directory, nuscenes_root):
    if case_name == "load":
        config = RECIPES["bevcar"].apply_overrides({"data.root": nuscenes_root})
        dataset = open_split(config.data, "val", config.model)
        return lambda: dataset.collate([dataset.load_sample(1)])
    recompute = case_name == "train-published-size"
    if not recompute:
        reuse_freed_memory(torch.device("cpu"))  # as the commands do
    query_settings = dict.fromkeys(("learned_queries", "learned_fusion_queries"), case_name != "forward-variant_res50")
    model = load(next(directory.glob("*.pth")), recompute=recompute, **query_settings)
    inputs = create_model_inputs(load_recording("inputs"), CASES[case_name].image_size)
    if case_name.startswith("forward"):
        return torch.no_grad()(lambda: model(**inputs))
    if case_name == "train-3-layers":
        del model.lifting_layers[3:]
        del model.fusion_layers[3:]
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 3e-4, fused=True)

    def run_training_step():
        losses = compute_unweighted_losses(
            model(**inputs), *load_targets(load_recording("inputs"), "both"), model.classes
        )
        sum(weight * losses[name] for name, weight in model.loss_weights().items()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()

    return run_training_step


if __name__ == "__main__":
    repeat_counts = {name: case.repeat_count for name, case in CASES.items()}
    run_benchmark_cases(__doc__, repeat_counts, write_case_files, create_timed_function)
