"""Run the documentation's commands and snippets, and check its settings keys, on the files of `support.released`."""

import re
import shlex
import shutil
from collections import defaultdict
from contextlib import chdir

import numpy as np
import torch

from segwright.models import get_model_table
from segwright.train.recipes.minkowski_ptv3 import ENCODER_RECIPES
from support.pages import extract_commands, extract_recipes, extract_settings_keys, get_page_task, list_user_pages
from support.ptv3_data import write_tiny_encoder
from support.released import TASKS, extract_archive, run_command, run_expecting_error
from support.rooms import render_frames, write_frames

MISSING_PATH = "missing-input"
EXISTING_PATH = "existing-output"
UNKNOWN_KEY = "unknown_setting"
SMNET_FRAME_SIZE = (24, 32)
# The commands that take a key, by its first component. Any other key belongs to the training script alone.
KEY_COMMANDS = {
    **dict.fromkeys(("model", "data", "eval", "stream"), ("train", "evaluate")),
    **dict.fromkeys(
        ("output", "method", "submit", "coloured", "confidence", "split", "rate", "frame_rate"), ("predict",)
    ),
    **dict.fromkeys(("lists", "levels", "keep_frames", "seed", "splits", "link", "normals"), ("prepare",)),
    **dict.fromkeys(("scenes", "rooms", "images", "sequences", "rig"), ("demo-data",)),
    **dict.fromkeys(("dtype", "compile"), ("evaluate", "predict")),
    "frame_format": ("prepare",),
    "onnx": ("export",),
    "bag": ("prepare", "predict"),
}
TASK_KEY_COMMANDS = {("esr", "rate"): ("prepare",), ("esr", "value_range"): ("prepare",)}
# The files and directories that snippets read: the task whose archive has a substitute, and its path in that archive
SNIPPET_FILES = {
    "recording.npz": ("esr", "data/recording0.npz"),
    "photo.jpg": ("imagenet_s", "data/images/000000.JPEG"),
    "rig/train/scene-0001": ("bevcar", "prepared/train/scene-0001"),
    "scan.ply": ("minkowski", "data/room0.ply"),
}


def collect_commands(root):
    """Return the distinct commands of the user pages under `root`, and one command for each recipe that they name."""
    pages = list_user_pages(root)
    commands = [example.text for example in extract_commands(pages)]
    for page in pages:
        tasks = [get_page_task(page)] if get_page_task(page) else TASKS
        commands += [f"train/{task}.py {recipe}" for task in tasks for recipe in extract_recipes(page)]
    return list(dict.fromkeys(commands))


def collect_settings_keys(root):
    """Return {(command, task): keys}. The task is None for keys that the pages attribute to no particular task."""
    keys_by_task = defaultdict(set)
    for page in list_user_pages(root):
        for key in extract_settings_keys(page):
            is_shared = get_page_task(page) is None and key.startswith(("train.", "eval."))
            for task in TASKS if is_shared else [get_page_task(page)]:
                keys_by_task[task].add(key)
    keys_by_task[None] -= {key for task in TASKS for key in keys_by_task[task]}
    keys_by_command = defaultdict(set)
    for task, keys in keys_by_task.items():
        for key in keys:
            group = key.partition(".")[0]
            for command in TASK_KEY_COMMANDS.get((task, group)) or KEY_COMMANDS.get(group, ["train"]):
                keys_by_command[command, task].add(key)
    return dict(sorted(keys_by_command.items(), key=str))


def create_snippet_inputs(task):
    """Return the variables that the snippet on the page of `task` leaves to the reader."""
    torch.manual_seed(0)
    intrinsics = np.array([[16.0, 0, 16], [0, 16, 12], [0, 0, 1]])
    match task:
        case "bevcar":
            camera_matrix = torch.eye(4)
            camera_matrix[:3, :3] = torch.from_numpy(intrinsics)
            return {
                "images": torch.rand(1, 2, 3, 32, 64),
                "intrinsics": camera_matrix.repeat(1, 2, 1, 1),
                "ref_from_cam": torch.eye(4).repeat(1, 2, 1, 1),
                "features": torch.rand(1, 1, 10, 7),
                "coords": torch.tensor([[[14, 4, 12]]]),
                "count": torch.tensor([1]),
            }
        case "esr":
            windows = torch.rand(1, 5, 2, 16, 24)
            return {"windows": windows[:, :3], "next_windows": windows[:, 1:4], "many_windows": windows}
        case "imagenet_s":
            return {"images": torch.randint(256, (1, 3, 48, 64), dtype=torch.uint8), "height": 96, "width": 128}
        case "minkowski":
            coordinates = torch.nn.functional.pad(torch.randint(20, (300, 3)), (1, 0))
            return {"coords": coordinates, "feats": torch.rand(300, 4)}
        case "smnet":
            color = torch.randint(256, (*SMNET_FRAME_SIZE, 3), dtype=torch.uint8).numpy()
            depth = np.full(SMNET_FRAME_SIZE, 2, np.float32)
            return {"camera": [(color, depth, np.diag([1.0, -1, -1, 1]))] * 2, "intrinsics": intrinsics}
    return {}


class ExampleRunner:
    """Checks examples in `directory`, into which it extracts the released weights and results of every task."""

    def __init__(self, directory):
        self.directory = directory
        self.released = {task: extract_archive(task, directory / "released" / task) for task in TASKS}
        self._unknown_key_errors = {}
        for name in (f"{EXISTING_PATH}/README.md", f"{EXISTING_PATH}.onnx", f"{EXISTING_PATH}.safetensors"):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).touch()
        (directory / f"{EXISTING_PATH}-encoder.onnx").touch()

    def check_command(self, command):
        """Assert that all options, settings and values of `command` are accepted, without doing its work.

        The command gets real weights and one unusable path, and must fail on that path. That it validates its settings
        before it looks at the path is asserted too, with an unknown key.
        """
        arguments = shlex.split(command)
        if arguments[1:2] == ["compare"]:
            result = self.released["imagenet_s"].directory / "result"
            run_command(_replace_operands(arguments, 2, [result] * _count_operands(arguments, 2)), self.directory)
            return
        task = next(iter(re.findall(rf"\b({'|'.join(TASKS)})\b", command)), "imagenet_s")
        arguments = self._substitute_paths(arguments, task)
        # A settings file is read before the other settings, so these are checked once without it.
        without_file = [text for text in arguments if not text.endswith((".yaml", ".yml"))]
        name = arguments[1] if arguments[0] == "segwright" else "train"
        self._get_unknown_key_error(name, task)
        for variant in dict.fromkeys(map(tuple, (arguments, without_file))):
            message = run_expecting_error(variant, self.directory)
            assert MISSING_PATH in message or EXISTING_PATH in message, f"{command}: {message}"

    def check_settings_keys(self, command, task, keys):
        """Assert that `command` knows each of `keys`: for `task`, or if that is None, for at least one task."""
        if task is not None and self._find_key_error(command, task, sorted(keys)) is None:
            return
        for key in sorted(keys):
            errors = (
                self._find_key_error(command, candidate, [key], architecture)
                for candidate in ([task] if task else TASKS)
                for architecture in [None, *(get_model_table(candidate) if key.startswith("model.") else ())]
            )
            assert None in errors, f"{command} {task or 'any task'}: has no setting {key}"

    def run_snippet(self, snippet, directory):
        """Execute `snippet` in `directory` with the released weights, and return its variables."""
        page_task = get_page_task(directory / snippet.page_name)
        # A run directory stands in for each name, also for the authors' files, which have their own tests.
        for name in re.findall(r'^[^#\n]*\b(?<!np\.)load(?:_predictor)?\(\s*"([^"]+)"', snippet.text, re.MULTILINE):
            task = page_task or next((task for task in TASKS if task in name.lower()), "imagenet_s")
            (directory / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(self.released[task].weights, directory / name / "best.safetensors")
        for task in re.findall(r'"([a-z_]+)(?:-\{\w+\})?\.onnx"', snippet.text):
            settings = [f"onnx.frame_size={list(SMNET_FRAME_SIZE)}"] if task == "smnet" else []
            run_command(["segwright", "export", self.released[task].weights, f"{task}.onnx", *settings], directory)
        for name, (task, source_name) in SNIPPET_FILES.items():
            if f'"{name}' in snippet.text:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).symlink_to(self.released[task].directory / source_name)
        if '"drive.mcap"' in snippet.text:
            from support.bags import convert_rig  # needs the extra `ros`

            convert_rig(self.released["bevcar"].directory / "prepared/train/scene-0001", directory)
            (directory / "scene-0001/scene-0001.mcap").rename(directory / "drive.mcap")
        if '"test.laz"' in snippet.text:
            import laspy  # needs the extra `las`

            las = laspy.create(point_format=3)
            las.xyz = np.random.default_rng(0).uniform(0, 4, (300, 3))
            las.write(directory / "test.laz")
        if '"my_scan"' in snippet.text:
            write_frames(directory / "my_scan", render_frames(2)[1])
        variables = create_snippet_inputs(page_task)
        with chdir(directory):
            exec(compile(snippet.text, snippet.page_name, "exec"), variables)
        return variables

    def _substitute_paths(self, arguments, task):
        weights = str(self.released[task].weights)
        needs_encoder = task == "minkowski" and not set(ENCODER_RECIPES).isdisjoint(arguments)
        if needs_encoder or (task == "minkowski" and any(text.startswith("eval.protocol=") for text in arguments)):
            weights = str(write_tiny_encoder(self.directory)[1])
        if needs_encoder:
            arguments = [*arguments, f"train.init={weights}"]
        match arguments:
            case ["segwright", "evaluate", *_]:
                arguments = _replace_operands(arguments, 3, [weights, MISSING_PATH])
            case ["segwright", "predict", *_]:
                inputs = [MISSING_PATH] * (_count_operands(arguments, 3) - 1)
                arguments = _replace_operands(arguments, 3, [weights, *inputs])
            case ["segwright", "prepare", *_]:
                arguments = _replace_operands(arguments, 3, [MISSING_PATH, "output"])
            case ["segwright", "check", *_]:
                arguments = _replace_operands(arguments, 3, [MISSING_PATH])
            case ["segwright", "demo-data", *_]:
                arguments = _replace_operands(arguments, 3, [EXISTING_PATH])
            case ["segwright", "export", _, output, *_] if output.endswith("/"):
                arguments = _replace_operands(arguments, 2, [weights, f"{EXISTING_PATH}/"])
            case ["segwright", "export", _, output, *_]:
                arguments = _replace_operands(arguments, 2, [weights, f"{EXISTING_PATH}.{output.rpartition('.')[2]}"])
            case [script, *_] if script != "segwright" and "--data" not in arguments:
                arguments = [*arguments, "--data", MISSING_PATH]
        option_values = {"--data": MISSING_PATH, "--out": "output", "--json": "output.json"}
        substituted = []
        for previous, text in zip(["", *arguments], arguments, strict=False):
            text = option_values.get(previous, text)
            text = re.sub(r"^(train\.init=).*", lambda match: match[1] + weights, text)
            text = re.sub(r"^(masks=|test_list=)[^=]+$", rf"\1{MISSING_PATH}", text)
            substituted.append(re.sub(r"[^=]+(\.ya?ml)$", rf"{MISSING_PATH}\1", text))
        return substituted

    def _run_with_unknown_key(self, command, task, keys, architecture=None):
        """Return the error message of `command` when it is given `keys` and then an unknown key."""
        arguments = {
            "train": f"train/{task}.py",
            "evaluate": f"segwright evaluate {task} WEIGHTS DATA",
            "predict": f"segwright predict {task} WEIGHTS INPUT --out DIR",
            "prepare": f"segwright prepare {task} SOURCE DIR",
            "check": f"segwright check {task} DATA",
            "demo-data": f"segwright demo-data {task} DIR",
            "export": "segwright export WEIGHTS FILE.onnx",
        }[command].split()
        unknown_key = f"onnx.{UNKNOWN_KEY}" if command == "export" else UNKNOWN_KEY
        settings = [f"{key}=null" for key in (*keys, unknown_key)]
        settings += [f"model.architecture={architecture}"] if architecture else []
        return run_expecting_error([*self._substitute_paths(arguments, task), *settings], self.directory)

    def _get_unknown_key_error(self, command, task):
        if (command, task) not in self._unknown_key_errors:
            message = self._run_with_unknown_key(command, task, [])
            assert UNKNOWN_KEY in message, f"{command} {task}: does not validate its settings first: {message}"
            self._unknown_key_errors[command, task] = message
        return self._unknown_key_errors[command, task]

    def _find_key_error(self, command, task, keys, architecture=None):
        """Known keys leave the error about a following unknown key unchanged. Return any other error, or None."""
        message = self._run_with_unknown_key(command, task, keys, architecture)
        if architecture:  # the suggested names depend on it
            return None if f"no setting {UNKNOWN_KEY}" in message else message
        return None if message == self._get_unknown_key_error(command, task) else message


def _count_operands(arguments, start):
    """Return the number of arguments from index `start` up to the first option or setting."""
    indices = (index for index, text in enumerate(arguments[start:]) if text.startswith("--") or "=" in text)
    return next(indices, len(arguments) - start)


def _replace_operands(arguments, start, operands):
    assert _count_operands(arguments, start) == len(operands), f"{arguments}: expected {len(operands)} paths"
    return [*arguments[:start], *operands, *arguments[start + len(operands) :]]


def run_tour(page, directory):
    """Run the commands of the tour in order, on less data and for two steps, and check the files that they write."""
    for example in extract_commands([page]):
        arguments = shlex.split(example.text.replace(".onnx", ".safetensors"))
        if arguments[0] != "segwright":
            arguments += ["train.steps=2", "train.workers=0"]
            arguments += [] if "--data" in arguments else ["data.generated_images=30"]
        elif arguments[1] == "demo-data":
            arguments.append("images=30")
        run_command(arguments, directory)
    assert (directory / "scored/tuned/report.html").exists()
    assert list(directory.glob("predictions/masks/*/*.png"))
