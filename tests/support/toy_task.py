"""A tiny task with augmentation, dropout, batch norm and unequal label counts, into which faults can be injected.

TOY_FAULTS is a JSON object. It maps a fault's name to the steps or sample names at which `has_fault` reports it.
"""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from segwright.common.checkpoint import ModelMetadata
from segwright.common.config import Config
from segwright.common.errors import UserError
from segwright.common.loader import Dataset
from segwright.evaluate.predictor import Predictor
from segwright.evaluate.result import EvaluationResult
from segwright.metrics.confusion import ConfusionMatrix
from segwright.models.spec import TaskModel
from segwright.train.engine.config import RunConfig
from segwright.train.engine.optim import compute_one_cycle_rate
from segwright.train.engine.run import Run
from segwright.train.launch import launch

FAULTS = json.loads(os.environ.get("TOY_FAULTS", "{}"))
RANK = int(os.environ.get("RANK", 0))
POINT_COUNT = 16


def has_fault(fault, step_or_sample_name):
    return step_or_sample_name in FAULTS.get(fault, [])


class DataConfig(Config):
    root: Path | None = None
    samples: int = 22
    val_samples: int = 5
    resume_mutable_fields = ("root", "samples", "val_samples")


class ToyConfig(RunConfig):
    data: DataConfig = DataConfig()
    lr: float = 0.02
    dropout: float = 0.2
    classes: int = 3


class PointDataset(Dataset):
    def __init__(self, split, sample_count):
        self.names = [f"{split}-{index}" for index in range(sample_count)]

    def load_sample(self, index, rng):
        name = self.names[index]
        if has_fault("unreadable", name):
            raise UserError(f"{name}: cannot be read.")
        if has_fault("slow", name):
            time.sleep(FAULTS["seconds"])
        sample_rng = np.random.default_rng(list(name.encode()))
        points = sample_rng.normal(size=(POINT_COUNT, 4))
        if rng:
            points += rng.normal(0, 0.1, points.shape)
        labels = points[:, :3].argmax(1)
        if rng:
            labels[sample_rng.random(POINT_COUNT) >= sample_rng.uniform(0.3, 1)] = -1
        if has_fault("unlabeled", name):
            labels[:] = -1
        if has_fault("nan", name):
            points[:] = np.nan
        return torch.tensor(points, dtype=torch.float32), torch.tensor(labels)

    def collate(self, samples):
        return [torch.cat(tensors) for tensors in zip(*samples, strict=True)]


class ToyModel(nn.Sequential, TaskModel):
    def __init__(self, config):
        body = [nn.Linear(4, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(config.dropout), nn.Linear(64, 64)]
        super().__init__(nn.Sequential(*body), nn.ReLU(), nn.Linear(64, config.classes))


class ToyPredictor(Predictor):
    def preprocess(self, points):
        return torch.from_numpy(points)

    def postprocess(self, output, batch):
        return list(output.argmax(1).split(POINT_COUNT))


class ToyMetric:
    def __init__(self, class_count, device, step):
        self._matrix = ConfusionMatrix(3, class_count, device=device)
        self._step = step

    def update(self, outputs, targets):
        if RANK == 0 and has_fault("signal_in_validation", self._step):
            os.kill(os.getpid(), signal.SIGTERM)
        self._matrix.update(targets, torch.cat(outputs))

    def all_reduce(self, accelerator):
        self._matrix.all_reduce(accelerator)

    def compute(self):
        scores = {"correct": int(self._matrix.counts.trace()), "points": int(self._matrix.counts.sum())}
        return EvaluationResult(scores["points"] // POINT_COUNT, scores, primary_score=scores["correct"])


class DeviceReadCounter(TorchFunctionMode):
    """Counts the calls from train/engine that would wait for a GPU. What `cpu` returns is on the host."""

    def __init__(self):
        super().__init__()
        self.counts_by_step = [0]
        self._host_tensors = []

    def start_step(self):
        self.counts_by_step.append(0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in ("cpu", "item", "tolist", "numpy", "__bool__", "__float__", "__int__", "nonzero"):
            is_engine_call = Path(sys._getframe(1).f_code.co_filename).match("train/engine/*")
            address = args[0].untyped_storage().data_ptr()
            is_on_host = any(address == tensor.untyped_storage().data_ptr() for tensor in self._host_tensors)
            if is_engine_call and not is_on_host:
                self.counts_by_step[-1] += 1
            if name == "cpu":
                self._host_tensors.append(args[0])
        return function(*args, **kwargs or {})


def inject_step_faults(step):
    is_last_rank = int(os.environ.get("WORLD_SIZE", 1)) == RANK + 1
    time.sleep(FAULTS.get("step_seconds", 0))
    if has_fault("kill", step) and is_last_rank:
        os.kill(os.getpid(), signal.SIGKILL)
    if has_fault("raise", step) and is_last_rank:
        raise ZeroDivisionError("injected into the last rank")
    if has_fault("hang", step) and (not is_last_rank or RANK == 0):
        time.sleep(300)
    if has_fault("full_disk", step):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def train_step(run, step, accelerator):
    inject_step_faults(step.number)
    for points, labels in step.micro_batches:
        label_count = (labels >= 0).sum()
        with accelerator.accumulate(run.model):
            logits = run.model(points)
            if RANK == 0 and has_fault("infinite_gradient", step.number):
                logits.register_hook(lambda gradient: gradient * torch.inf)
            loss = F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum") / label_count.clamp(min=1)
            accelerator.backward(loss)
        run.accumulate_metrics(loss, input_sum=points.sum().nan_to_num(), counts=label_count)
    run.update_weights(clip=1)
    if step.should_log:
        counts = run.get_counts()
        run.log_training({} if counts is None else {"labeled": int(counts)})


def train(config, setup):
    accelerator = setup.accelerator
    if "loss_scale" in FAULTS:  # the state that fp16 has on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=FAULTS["loss_scale"])
        accelerator.native_amp = True
        accelerator.state._mixed_precision = "fp16"
    if "report_timeout" in FAULTS:
        print("timeout", torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout)
    train_dataset = PointDataset("train", config.data.samples)
    val_dataset = PointDataset("val", config.data.val_samples)
    network = ToyModel(config)
    optimizer = torch.optim.AdamW(network.parameters(), eps=1e-4)
    metadata = ModelMetadata("toy", {"classes": config.classes})

    def get_learning_rate(step, total_steps):
        return compute_one_cycle_rate(step, total_steps, config.lr, 0.3)

    with Run(setup, network, optimizer, get_learning_rate, train_dataset, val_dataset, metadata) as run:
        predictor = ToyPredictor(run.loaded_model)
        read_counter = DeviceReadCounter().__enter__() if "count_reads" in FAULTS else None
        while True:
            for step in run.iterate_steps():
                if read_counter:
                    read_counter.start_step()
                train_step(run, step, accelerator)
            result = run.validate(predictor, ToyMetric(config.classes, accelerator.device, run.progress.step))
            if not run.should_continue():
                if read_counter:
                    print(read_counter.counts_by_step[1:-1])
                return result


DEMO = {"steps": 12, "batch_size": 12, "micro_batch": 2, "workers": 0, "log_every": 2, "eval_every": 4, "save_every": 3}

if __name__ == "__main__":
    launch("toy", {"demo": ToyConfig().apply_overrides({"train": DEMO})}, train)
