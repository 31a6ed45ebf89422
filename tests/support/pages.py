"""Extract the commands, Python snippets, settings keys and recipes from the user documentation."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from support.released import TASKS

DEVELOPER_PAGES = ("adding-a-model.md", "adding-a-task.md", "architecture.md")
GENERATED_PAGE = "settings.md"  # its keys come from the config classes
# Pages that describe one task, in addition to `<task>.md`
PAGE_TASKS = {
    "ptv3.md": "minkowski",
    "porting-ptv3.md": "minkowski",
    "bmcnet.md": "esr",
    "image-training.md": "imagenet_s",
    "rig.md": "bevcar",
    "ros.md": "bevcar",
    **{f"porting-{task}.md": task for task in TASKS},
}
SETTINGS_GROUPS = "train|model|data|val_data|optimizer|schedule|eval|stream|output|onnx|lists|method|bag"
# Inline code that has the form of a settings key, but is a file name, a placeholder or Python
NOT_SETTINGS = {"train.txt", "train.log", "method.txt", "model.classes", "model.safetensors", "key", "output_stride"}


@dataclass(frozen=True)
class Example:
    """A snippet or a command. Examples with the same `text` are equal, whichever page they are on."""

    text: str
    page_name: str = field(compare=False)


def list_user_pages(root):
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    return [page for page in pages if page.name not in (*DEVELOPER_PAGES, GENERATED_PAGE)]


def get_page_task(page):
    """Return the task that `page` describes, or None if it applies to several."""
    return page.stem if page.stem in TASKS else PAGE_TASKS.get(page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def extract_snippets(pages):
    return [Example(code, page.name) for page in pages for code in extract_code_blocks(page, "python")]


def extract_commands(pages):
    """Return the commands in `sh` blocks, without their launcher: each starts with `segwright` or `train/<task>.py`."""
    commands = []
    for page in pages:
        for line in "".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if not line.startswith(("segwright ", "accelerate launch ", "sbatch ")):
                continue
            arguments = shlex.split(re.sub(r"-m segwright\.train\.(\w+)", r"train/\1.py", line), comments=True)
            starts = [index for index, text in enumerate(arguments) if re.fullmatch(r"segwright|train/\w+\.py", text)]
            assert starts, f"{page.name}: neither segwright nor a training script is started by: {line}"
            commands.append(Example(shlex.join(arguments[starts[0] :]), page.name))
    return commands


def extract_repository_paths(pages):
    """Return the files under `accelerate_configs/` that the commands name."""
    blocks = "".join(block for page in pages for block in extract_code_blocks(page, "sh"))
    return sorted(set(map(Path, re.findall(r"accelerate_configs/[\w.]+", blocks))))


def extract_settings_keys(page):
    """Return the dotted keys that `page` names, and the undotted ones that have a value or a table row.

    In `train.steps`, `.epochs` the second key is `train.epochs`. A leading ellipsis continues the previous row's group.
    """
    text = page.read_text(encoding="utf-8")
    keys = set()
    group = None
    in_settings_table = False
    for line in re.sub(r"```(sh|python)\n.*?```", "", text, flags=re.DOTALL).splitlines():
        in_settings_table = line.startswith("| Setting") or (in_settings_table and line.startswith("|"))
        if in_settings_table and not line.startswith("| Setting"):
            keys.update(re.findall(r"`([a-z_]+)`", line.split("|")[1]))
        keys.update(re.findall(r"[\[`]([a-z_]+)=[a-z\dN,]+[\]`]", line))  # as in [rooms=N] or `link=true`
        keys.update(re.findall(rf"^((?:{SETTINGS_GROUPS})\.[\w.]+):", line))  # YAML blocks
        follows_key = False
        for separator, code in re.findall(r"([^`]*)`([^`]+)`", line):
            full_keys = re.findall(rf"(?:^|[ '])((?:{SETTINGS_GROUPS})(?:\.[a-z_]+)+)(?=$|[= '])", code)
            full_keys = [key for key in full_keys if key not in NOT_SETTINGS]
            abbreviation = re.fullmatch(r"(…?)((?:\.[a-z_]+)+)(=.*|\.…)?", code)
            if full_keys:
                keys.update(full_keys)
                group = full_keys[-1].rpartition(".")[0]
                follows_key = True
            elif abbreviation and (abbreviation[1] or (follows_key and len(separator) <= len(" with "))):
                keys.add(group + abbreviation[2])
                follows_key = True
            else:
                follows_key = False
    return sorted(keys - NOT_SETTINGS)


def extract_recipes(page):
    """Return the recipe names in the first column of the tables headed "Recipe", and after the words "the recipe"."""
    text = page.read_text(encoding="utf-8")
    recipes = set(re.findall(r"[Tt]he recipe `(\w+)`", text))
    for table in re.findall(r"^\| Recipe .*?\n\n", text, re.MULTILINE | re.DOTALL):
        for row in table.strip().splitlines():
            recipes.update(re.findall(r"`(\w+)`", row.split("|")[1]))
    return sorted(recipes)
