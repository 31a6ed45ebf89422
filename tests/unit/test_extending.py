"""The examples of docs/adding-a-task.md and docs/adding-a-model.md, added to a copy of the package."""

import json
import re
import shutil
import sys

import numpy as np
import pytest

from segwright.evaluate.tasks import TASKS
from support.commands import ROOT, run_process

# One process runs everything, to import PyTorch only once.
SCRIPT = """
import runpy, sys
import numpy as np
from segwright import load_predictor

for module, *arguments in {commands}:
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as error:
        assert not error.code, arguments
for run_directory in ("runs/spirals/demo", "fourier"):
    predictor = load_predictor(run_directory)
    labels = [int(predictor.predict(row[:2])) for row in np.loadtxt("spirals/val.txt")]
    print(type(predictor.model).__name__, *predictor.class_names, 100 * np.mean(labels == np.arange(400) % 2))
"""


def read_code_blocks(page_name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page_name).read_text(), re.DOTALL)


def add_examples(package):
    file_names = ["models/spirals/registry.py", "evaluate/spirals/task.py", "train/spirals.py"]
    for name, code in zip(file_names, read_code_blocks("adding-a-task.md", "python"), strict=True):
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(code)
    table = package / "evaluate/tasks.py"
    (row,) = read_code_blocks("adding-a-task.md", "text")
    table.write_text(table.read_text().replace("TASKS = {\n", "TASKS = {\n" + row))

    (package / "models/spirals/fourier.py").write_text(*read_code_blocks("adding-a-model.md", "python"))
    with (package / file_names[0]).open("a") as registry:
        registry.write("from segwright.models.spirals.fourier import FourierConfig, FourierFeatures\n")
        registry.write(*read_code_blocks("adding-a-model.md", "text"))


def write_spirals(directory):
    directory.mkdir()
    labels = np.arange(400) % 2
    for seed, split in enumerate(("train", "val")):
        angles = np.random.default_rng(seed).uniform(1, 5, 400)
        points = angles * np.exp(1j * (angles + np.pi * labels))
        np.savetxt(directory / f"{split}.txt", np.column_stack([points.real, points.imag, labels]))


@pytest.mark.slow
def test_a_new_task_and_a_new_model_train_score_export_and_predict(tmp_path):
    package = tmp_path / "segwright"
    shutil.copytree(ROOT / ".pkg/segwright", package, ignore=shutil.ignore_patterns("__pycache__", *TASKS))
    add_examples(package)
    write_spirals(tmp_path / "spirals")
    training = "segwright.train.spirals", "train.workers=0"
    commands = [
        training,
        (*training, "model.frequencies=32", "model.architecture=fourier", "--out", "fourier"),
        ("segwright", "evaluate", "spirals", "runs/spirals/demo", "spirals", "--out", "mlp_result"),
        ("segwright", "evaluate", "spirals", "fourier", "spirals", "--out", "fourier_result"),
        ("segwright", "export", "runs/spirals/demo", "mlp.safetensors"),
        ("segwright", "export", "fourier", "fourier.onnx"),
    ]

    lines = run_process(sys.executable, "-c", SCRIPT.format(commands=commands), cwd=tmp_path).stdout.splitlines()

    for line, class_name, directory in zip(lines[-2:], ("MLP", "FourierFeatures"), ("mlp", "fourier"), strict=True):
        result = json.loads((tmp_path / f"{directory}_result/result.json").read_text())
        assert result["samples"] == 400
        assert result["scores"]["accuracy"] > 95
        assert line.split()[:3] == [class_name, "left", "right"]
        assert float(line.split()[3]) == pytest.approx(result["scores"]["accuracy"])
    assert "accuracy" in (tmp_path / "mlp_result/report.html").read_text()
    assert (tmp_path / "mlp.safetensors").exists()
    assert (tmp_path / "fourier.onnx").exists()
