"""The work that `gpu.py` times: the published models with the recordings' weights, on one synthetic batch."""

from itertools import cycle

import torch

from segwright import load_predictor
from segwright.data.bevcar.preprocess import BevInputs
from segwright.data.smnet.sequences import compute_habitat_intrinsics
from segwright.evaluate.esr.predictor import WindowBatch
from segwright.models import load
from segwright.train.engine.optim import create_optimizer
from segwright.train.recipes import bevcar, esr, imagenet_s, minkowski, smnet
from support import events, masks, pointcept, recorded, rooms
from support.workloads import create_workload

TRAINING_CASES = (
    "bevcar-train",
    "bevcar-train-recompute",
    "esr-train",
    "bmcnet-train",
    "smnet-train",
    "imagenet_s-train",
    "ptv3-train",
)
INFERENCE_CASES = ("bevcar-forward", "esr-forward", "bmcnet-forward", "smnet-frame", "ptv3-forward")
OPTIMIZER_CONFIGS = {
    "bevcar": bevcar.RECIPES["bevcar"].optimizer,
    "bmcnet": esr.RECIPES["bmcnet"].optimizer,
    "esr": esr.RECIPES["esr"].optimizer,
    "imagenet_s": imagenet_s.RECIPES["vit_small_sere"].optimizer,
    "ptv3": minkowski.RECIPES["ptv3_scannet"].optimizer,
    "smnet": smnet.RECIPES["smnet"].optimizer,
}
MODEL_SETTINGS = {"bevcar-train-recompute": {"recompute": True}, "imagenet_s-train": {"drop_path": 0.1}}
EVENT_INPUT_SHAPES = {"esr-forward": (64, 2, 90, 160), "bmcnet-forward": (16, 2, 45, 80)}  # one step for each window
FRAME_SIZE = (480, 640)


def write_task_files(task, directory):
    """Write a task's weights in the authors' format, and its batch as batch.pt."""
    directory.mkdir(parents=True, exist_ok=True)
    write_weights, name = {
        "bevcar": (recorded.write_upstream_checkpoint, "bevcar"),
        "bmcnet": (events.write_bmcnet_checkpoint, "bmcnet"),
        "esr": (events.write_checkpoint, "esr"),
        "imagenet_s": (masks.write_upstream_checkpoint, "vit_small"),
        "ptv3": (lambda case, parent: pointcept.write_model_file(case, parent / "model.pth"), "ptv3_scannet"),
        "smnet": (rooms.write_upstream_checkpoint, "smnet"),
    }[task]
    write_weights(name, directory).rename(directory / "weights.pth")
    if task == "smnet":
        rooms.write_upstream_checkpoint("rednet", directory).rename(directory / "rednet.pth")
    torch.save(tuple(create_workload(task, published=True).batch), directory / "batch.pt")


def create_training_step(case, directory, device, dtype, *, should_compile):
    """Return a function that runs forward, backward and the optimizer, and then reads the loss, as a run does.

    The batch is already on the device. On a CPU, which only tests this script, the model has the size of the demo.
    """
    task = case.partition("-")[0]
    workload = create_workload(task, published=device.type != "cpu")
    if device.type != "cpu":
        workload = workload._replace(model=load(directory / "weights.pth", **MODEL_SETTINGS.get(case, {})))
    model, batch, forward, compute_loss = workload.to(device)
    optimizer = create_optimizer(model.train(), OPTIMIZER_CONFIGS[task].apply_overrides({"lr": 1e-6}))
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if should_compile:
        model.compile_static(fullgraph=True)

    def run_step():
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            outputs = forward(model, batch)
        loss = compute_loss(outputs.float(), batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        loss.item()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def create_inference_pass(case, directory, device, dtype, *, should_compile):
    """Return a function that runs the predictor from preprocessed inputs on the host to outputs on the host."""
    settings = {"model": {"encoder.weights": directory / "rednet.pth"}} if case == "smnet-frame" else {}
    predictor = load_predictor(directory / "weights.pth", device, dtype, should_compile, **settings)
    if case == "bevcar-forward":
        inputs, _ = torch.load(directory / "batch.pt")
        return lambda: predictor.predict_batch(BevInputs(inputs, [None]))[0].logits.cpu()
    if case == "ptv3-forward":
        coords, feats, _ = torch.load(directory / "batch.pt")
        room = [tensor[coords[:, 0] == 0] for tensor in (coords, feats)]

        def label_room():
            with predictor.inference_context():
                return predictor.call_model(*room).argmax(1).cpu()

        return label_room
    if case in EVENT_INPUT_SHAPES:
        windows = torch.poisson(torch.full(EVENT_INPUT_SHAPES[case], 0.1), torch.Generator().manual_seed(0))
        return lambda: predictor.predict_batch(WindowBatch(windows.byte()))[0].counts.cpu()
    intrinsics = compute_habitat_intrinsics(*FRAME_SIZE)
    frames = cycle(rooms.render_frames(4, image_size=FRAME_SIZE, intrinsics=intrinsics)[1])
    return lambda: predictor.predict(*next(frames), intrinsics)
