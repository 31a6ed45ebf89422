"""A predictor inside another program leaves that program's process as it was."""

import gc
import logging
import os
import random
import signal
import socket
import sys
import threading
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import PartialState

from segwright import load_predictor
from segwright.common.errors import UserError, collect_errors, report_data_error
from segwright.evaluate.tasks import TASKS
from support.commands import run_process

CALIBRATION = {
    "cameras": {
        "front": {
            "intrinsics": [[100, 0, 64], [0, 100, 32], [0, 0, 1]],
            "pose": {"translation": [1, 0, 1.5], "rotation": [0.5, -0.5, 0.5, -0.5]},
        }
    }
}


def create_arguments(task_name):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(64, 128, 3), dtype=np.uint8)
    events = np.zeros(5000, [("x", np.int16), ("y", np.int16), ("t", np.int64), ("p", np.bool_)])
    events["x"] = rng.integers(16, size=len(events))
    events["y"] = rng.integers(16, size=len(events))
    events["t"] = np.arange(len(events))
    intrinsics = np.array(CALIBRATION["cameras"]["front"]["intrinsics"], float)
    return {
        "bevcar": ({"front": image}, CALIBRATION),
        "esr": (events, (16, 16)),
        "imagenet_s": (image,),
        "minkowski": (rng.random((500, 3)), image.reshape(-1, 3)[:500]),
        "smnet": (image, np.full((64, 128), 2.0), np.eye(4), intrinsics),
    }[task_name]


def get_process_state():
    logger = logging.getLogger("segwright")
    return {
        "threads": threading.enumerate(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
        "environment": dict(os.environ),
        "streams": (sys.stdout, sys.stderr),
        "logging": (list(logger.handlers), logger.level, logger.propagate),
        "garbage collector": gc.isenabled(),
        "socket timeout": socket.getdefaulttimeout(),
        "accelerator": dict(PartialState._shared_state),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
    }


@pytest.mark.parametrize("task_name", TASKS)
def test_loading_and_predicting_change_no_process_state(task_name, demo_artifacts, monkeypatch):
    weights = demo_artifacts.get_run_directory(task_name)
    arguments = create_arguments(task_name)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("the allocator must stay as it is"))
    monkeypatch.setattr("gc.freeze", lambda: pytest.fail("the garbage collector must stay as it is"))
    expected = get_process_state()

    predictor = load_predictor(weights)
    result = predictor.predict(*arguments)

    assert result.to_image().mode == "RGB"
    assert predictor.class_names
    assert get_process_state() == expected


@pytest.mark.parametrize("task_name", TASKS)
def test_non_finite_outputs_are_an_error(task_name, demo_artifacts):
    predictor = load_predictor(demo_artifacts.get_run_directory(task_name))
    for parameter in predictor.model.parameters():
        parameter.data.fill_(torch.nan)
    predict = partial(predictor.predict, *create_arguments(task_name))
    if task_name == "esr":  # it buffers a short stream until the end
        predict()
        predict = predictor.flush
    with pytest.raises(UserError, match="not finite"):
        predict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float64"}, "dtype=float64 is not supported"),
        ({"dtype": torch.float16, "device": "cpu"}, "needs a GPU"),
        ({"device": "cuda:99"}, "device=cuda:99"),
        ({"device": "gpu"}, "device=gpu: cannot be used"),
        ({"data": {"short_sid": 64}}, "Did you mean data.short_side"),
    ],
)
def test_a_bad_option_is_named(options, message, demo_artifacts):
    with pytest.raises(UserError, match=message):
        load_predictor(demo_artifacts.get_run_directory("imagenet_s"), **options)


@pytest.mark.parametrize("task_name", TASKS)
def test_calls_may_alternate_with_inference_mode(task_name, demo_artifacts):
    arguments = create_arguments(task_name)
    images = []
    for context in (nullcontext, torch.inference_mode):
        predictor = load_predictor(demo_artifacts.get_run_directory(task_name))
        with context():
            predictor.predict(*arguments)
        images.append(predictor.predict(*arguments).to_image())
    assert images[0] == images[1]


def test_a_setting_may_be_an_array(demo_artifacts):
    predictor = load_predictor(
        demo_artifacts.get_run_directory("smnet"), data={"intrinsics": np.array([50.0, 50, 32, 24])}
    )
    assert list(predictor.config.data.intrinsics) == [50, 50, 32, 24]


def test_errors_collected_in_one_thread_are_still_raised_in_another():
    raised = []

    def report_error():
        with pytest.raises(UserError) as error:
            report_data_error("in the application's thread")
        raised.append(str(error.value))

    collected = []
    with collect_errors(collected):
        thread = threading.Thread(target=report_error)
        thread.start()
        thread.join()
    assert (raised, collected) == (["in the application's thread"], [])


def test_importing_the_package_does_not_import_pytorch():
    run_process(sys.executable, "-c", "import sys, segwright; assert 'torch' not in sys.modules")
