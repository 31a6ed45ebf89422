"""`segwright export WEIGHTS DIRECTORY/`, and `hf://` paths on a local stand-in for the hub."""

import json
import shutil
import sys
from contextlib import chdir
from dataclasses import replace

import pytest
import timm
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from safetensors.torch import save_file

from segwright import UserError, load_predictor, models
from segwright.common.checkpoint import Checkpoint, ModelMetadata, read_checkpoint_file, write_checkpoint
from segwright.data.minkowski.config import DataConfig, DatasetInfo
from segwright.models.minkowski.point_mlp import PointMLP, PointMLPConfig
from segwright.models.smnet.config import EncoderConfig
from segwright.models.smnet.encoders import load_pretrained_encoder
from segwright.models.spec import ModelIO
from segwright.train.engine.config import TrainConfig
from support.commands import build_launch_command, invoke_cli, read_metrics, run_process
from support.hub import TOKEN, Repository, get_hub_variables, serve_hub
from support.pages import extract_code_blocks
from support.ptv3_data import write_tiny_encoder, write_tiny_model
from support.released import TASKS, extract_archive
from support.rooms import write_upstream_checkpoint


@pytest.fixture(scope="module")
def released_images(tmp_path_factory):
    return extract_archive("imagenet_s", tmp_path_factory.mktemp("released"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The server, to which this process's client is redirected. The client has read its variables on import."""
    with serve_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def publish_files(hub, name, paths_by_name, branch="main"):
    repository = hub.repositories.setdefault(name, Repository())
    return repository.commit({file_name: path.read_bytes() for file_name, path in paths_by_name.items()}, branch)


def write_variant(source, path, **metadata):
    write_checkpoint(read_checkpoint_file(source).replace_metadata(**metadata), path)
    return path


def run_card_example(directory):
    """Run the Python example in the card of an exported `directory`, and return its variables."""
    (code,) = extract_code_blocks(directory / "README.md", "python")
    variables = {}
    with chdir(directory):
        exec(code, variables)
    return variables


@pytest.mark.slow
@pytest.mark.parametrize("task_name", TASKS)
def test_card_example_runs(task_name, tmp_path):
    weights = extract_archive(task_name, tmp_path / "released").weights
    directory = tmp_path / "model-1.5"
    invoke_cli("export", weights, f"{directory}/")
    assert sorted(path.name for path in directory.iterdir()) == ["README.md", "model.safetensors"]
    assert ModelCard.load(directory / "README.md").data.library_name == "segwright"
    assert "held_out" not in read_checkpoint_file(directory).metadata.preprocessing
    assert run_card_example(directory)["result"].to_image().width > 0


def test_card_example_has_the_fields_of_a_survey_model(tmp_path):
    field_scaling = {"intensity": [20_000, 5000], "it's {x}\ny": [0, 1]}
    preprocessing = {"classes": {"2": "ground", "6": "building"}, "features": ["ones"], "voxel": 500, "unit": "mm"}
    preprocessing |= {"fields": list(field_scaling), "field_scaling": field_scaling, "geometry": True}
    info = DatasetInfo.from_config(DataConfig().apply_overrides(preprocessing))
    model = PointMLP(PointMLPConfig(), ModelIO(in_channels=info.in_channels, num_classes=2))
    metadata = ModelMetadata("minkowski", model.config.model_dump(), preprocessing, tuple(info.class_names))
    write_checkpoint(Checkpoint(metadata, model.state_dict()), tmp_path / "weights.safetensors")
    invoke_cli("export", tmp_path / "weights.safetensors", tmp_path / "out")
    assert run_card_example(tmp_path / "out")["result"].labels.shape == (2000,)
    assert "in mm, with z up" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("write_weights", "requirement"),
    [
        (lambda directory: write_tiny_encoder(directory)[0], "has no classifier"),
        (lambda directory: write_tiny_model(directory / "model.pth", class_count=7), "needs the data.classes"),
        (lambda directory: write_upstream_checkpoint("smnet_small", directory), "needs the frame encoder"),
    ],
)
def test_card_example_names_what_incomplete_weights_need(write_weights, requirement, tmp_path):
    invoke_cli("export", write_weights(tmp_path), tmp_path / "out")
    assert requirement in (tmp_path / "out/README.md").read_text()
    assert "predictor" in run_card_example(tmp_path / "out")


@pytest.mark.slow
def test_onnx_metadata_has_nothing_private(demo_artifacts, tmp_path):
    weights = demo_artifacts.get_run_directory("imagenet_s") / "best.safetensors"
    preprocessing = read_checkpoint_file(weights).metadata.preprocessing
    private_settings = {"class_file": "/home/alice/classes.txt", "held_out": ["alice.jpg"]}
    write_variant(weights, tmp_path / "a.safetensors", preprocessing=preprocessing | private_settings)
    invoke_cli("export", tmp_path / "a.safetensors", tmp_path / "a.onnx")
    assert b"alice" not in (tmp_path / "a.onnx").read_bytes()


def test_repository_has_the_scores_and_nothing_private(demo_artifacts, tmp_path):
    run_directory = shutil.copytree(demo_artifacts.get_run_directory("imagenet_s"), tmp_path / "run")
    weights = run_directory / "best.safetensors"
    metadata = read_checkpoint_file(weights).metadata
    assert metadata.training_record
    preprocessing = {"class_file": "/home/alice/classes.txt", "val_split": "../alice.txt", "held_out": ["alice.jpg"]}
    model_config = {"pretrained": "alice/backbone.pth", "rf_source": "runs/alice"}
    write_variant(
        weights,
        weights,
        preprocessing=metadata.preprocessing | preprocessing,
        model_config=metadata.model_config | model_config,
    )
    invoke_cli("export", run_directory, tmp_path / "out", "card.repository=lab/shapes", "card.license=mit")
    invoke_cli("export", run_directory, tmp_path / "public.safetensors", "training_record=false")

    for path in [*(tmp_path / "out").iterdir(), tmp_path / "public.safetensors"]:
        for text in ("alice", "training_record", str(tmp_path)):
            assert text.encode() not in path.read_bytes()
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "image-segmentation")
    assert '"hf://lab/shapes"' in card.text
    assert f"| miou | {read_metrics(run_directory)[-1]['val/miou']:.4g} |" in card.text
    images = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    assert torch.equal(models.load(tmp_path / "out")(images), models.load(weights)(images))

    invoke_cli("export", run_directory, tmp_path / "resized", "data.short_side=64")
    assert "No scores" in (tmp_path / "resized/README.md").read_text()
    result_path = tmp_path / "result.json"
    data_root = demo_artifacts.get_data_root("imagenet_s")
    invoke_cli("evaluate", "imagenet_s", tmp_path / "resized", data_root, "--json", result_path, "eval.workers=0")
    invoke_cli("export", tmp_path / "resized", tmp_path / "scored", f"card.scores={result_path}")
    text = (tmp_path / "scored/README.md").read_text()
    assert f"| miou | {json.loads(result_path.read_text())['scores']['miou']:.4g} |" in text
    assert str(tmp_path) not in text
    message = invoke_cli("export", run_directory, tmp_path / "other", f"card.scores={result_path}", status=2)
    assert "has the scores of" in message
    arguments = (tmp_path / "resized", tmp_path / "other", f"card.scores={result_path}", "data.short_side=32")
    assert "was not scored with data.short_side=32" in invoke_cli("export", *arguments, status=2)
    settings = ("--json", result_path, "eval.workers=0", "data.short_side=32")
    invoke_cli("evaluate", "imagenet_s", tmp_path / "resized", data_root, *settings)
    invoke_cli("export", *arguments)


def write_retrained_weights(path):
    """Replace the weights in `path` by others with the same metadata."""
    checkpoint = read_checkpoint_file(path)
    state_dict = {key: tensor + 1 for key, tensor in checkpoint.state_dict.items()}
    write_checkpoint(replace(checkpoint, state_dict=state_dict), path)


def test_card_scores_follow_the_contents_of_the_weights(released_images, tmp_path):
    weights = shutil.copy(released_images.weights, tmp_path / "best.safetensors")
    result_path = tmp_path / "result.json"
    data_root = released_images.directory / "data"
    invoke_cli("evaluate", "imagenet_s", weights, data_root, "--json", result_path, "eval.workers=0")
    moved_weights = shutil.copy(weights, tmp_path / "moved.safetensors")
    write_retrained_weights(weights)

    invoke_cli("export", moved_weights, tmp_path / "moved", f"card.scores={result_path}")
    assert "| miou |" in (tmp_path / "moved/README.md").read_text()
    message = invoke_cli("export", weights, tmp_path / "retrained", f"card.scores={result_path}", status=2)
    assert "has the scores of another model" in message


def test_released_result_is_accepted_only_for_its_unchanged_file(tmp_path):
    released = extract_archive("imagenet_s", tmp_path / "released")
    result_path = released.directory / "result/result.json"
    option = f"card.scores={result_path}"
    with chdir(released.directory):
        invoke_cli("export", released.weights, tmp_path / "out", option)
        assert "| miou |" in (tmp_path / "out/README.md").read_text()
        arguments = ("export", released.weights, tmp_path / "other", option)
        assert "was not scored with data.short_side=32" in invoke_cli(*arguments, "data.short_side=32", status=2)
    assert "another file" in invoke_cli(*arguments, status=2)  # the result's relative path does not resolve
    write_retrained_weights(released.weights)
    with chdir(released.directory):
        assert "written later" in invoke_cli(*arguments, status=2)


@pytest.mark.parametrize("name", ["<img src=x> | [a](b) *c* `d`", "a\\|b\n```\n# c", "__é__ &amp; $x$ ~~y~~"])
def test_class_names_stay_text(name, released_images, tmp_path):
    metadata = read_checkpoint_file(released_images.weights).metadata
    weights = write_variant(
        released_images.weights,
        tmp_path / "weights.safetensors",
        class_names=(name, *metadata.class_names[1:]),
        preprocessing=metadata.preprocessing | {"label_map": {"other": name}},
    )
    invoke_cli("export", weights, tmp_path / "out")
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(ModelCard.load(tmp_path / "out/README.md").text)
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.children]
    assert [("text", " ".join(name.split()))] in cells
    preprocessing, _ = [json.loads(token.content) for token in tokens if token.info == "json"]
    assert preprocessing["label_map"] == {"other": name}


def test_export_keeps_existing_files(released_images, tmp_path):
    (tmp_path / "README.md").write_text("notes")
    assert "README.md: exists" in invoke_cli("export", released_images.weights, tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]
    assert (tmp_path / "README.md").read_text() == "notes"
    (tmp_path / "LICENSE").write_text("terms")
    assert "also has LICENSE" in invoke_cli("export", released_images.weights, tmp_path, "--force")
    assert (tmp_path / "LICENSE").read_text() == "terms"
    assert "is the file to be exported" in invoke_cli("export", tmp_path, tmp_path, "--force", status=2)
    run_directory = released_images.weights.parent
    assert "would publish" in invoke_cli("export", released_images.weights, run_directory, status=2)


def test_hub_paths_select_revisions_and_files(hub, released_images, tmp_path):
    def get_step(uri):
        return load_predictor(uri).loaded.metadata.step

    paths = {
        step: write_variant(released_images.weights, tmp_path / f"{step}.safetensors", step=step) for step in (1, 2)
    }
    first_commit = publish_files(hub, "lab/net", {"model.safetensors": paths[1], "run/best.safetensors": paths[1]})
    publish_files(hub, "lab/net", {"model.safetensors": paths[2]})
    publish_files(hub, "lab/net", {"model.safetensors": paths[1]}, "refs/pr/3")
    assert get_step("hf://lab/net") == 2
    assert get_step(f"hf://lab/net@{first_commit}") == 1
    assert get_step("hf://lab/net@refs/pr/3/model.safetensors") == 1
    assert get_step("hf://lab/net/run") == 1
    assert hub.count_downloads() == 2

    upstream_path = write_upstream_checkpoint("smnet_small", tmp_path)
    publish_files(hub, "lab/published", {"weights/smnet.pkl": upstream_path})
    actual = models.load("hf://lab/published/weights/smnet.pkl").state_dict()
    torch.testing.assert_close(actual, models.load(upstream_path).state_dict(), rtol=0, atol=0)


def test_commands_take_hub_paths(hub, released_images, tmp_path):
    commit = publish_files(hub, "lab/net", {"model.safetensors": released_images.weights})
    data_root = released_images.directory / "data"
    outputs = [
        invoke_cli("evaluate", "imagenet_s", weights, data_root, "eval.workers=0")
        for weights in (released_images.weights, "hf://lab/net")
    ]
    assert outputs[0].replace(str(released_images.weights), f"hf://lab/net@{commit}/model.safetensors") == outputs[1]
    invoke_cli("predict", "imagenet_s", "hf://lab/net", data_root / "images/000000.JPEG", "--out", tmp_path / "out")
    assert (tmp_path / "out/masks/000000.png").exists()
    invoke_cli("export", "hf://lab/net", tmp_path / "copy.safetensors")
    assert "exists" in invoke_cli("export", "hf://lab/net", tmp_path / "copy.safetensors", status=2)
    assert "does not upload" in invoke_cli("export", released_images.weights, "hf://lab/other", status=2)


def test_backbone_settings_take_hub_paths(hub, tmp_path):
    expected = timm.create_model("test_resnet").state_dict()
    save_file(expected, tmp_path / "backbone.safetensors")
    publish_files(hub, "lab/backbone", {"model.safetensors": tmp_path / "backbone.safetensors"})
    encoder = load_pretrained_encoder(EncoderConfig(name="test_resnet", weights="hf://lab/backbone"))
    assert torch.equal(encoder["network.layer1.0.conv1.weight"], expected["layer1.0.conv1.weight"])


def test_stored_settings_keep_both_slashes_of_a_hub_path():
    stored = TrainConfig().apply_overrides({"init": "hf://lab/net"}).model_dump(mode="json")
    assert stored["init"] == "hf://lab/net"
    assert TrainConfig().apply_overrides(stored).flatten()["init"] == "hf://lab/net"


def test_offline_mode_reads_the_cache(hub, released_images, monkeypatch):
    publish_files(hub, "lab/net", {"best.safetensors": released_images.weights})
    expected = load_predictor("hf://lab/net").loaded.path
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_predictor("hf://lab/net").loaded.path == expected
    with pytest.raises(UserError, match="hf://lab/other: is not in the cache, and HF_HUB_OFFLINE"):
        models.load("hf://lab/other")
    assert hub.requests == []


def test_private_repository_needs_the_token(hub, released_images, monkeypatch):
    publish_files(hub, "lab/net", {"model.safetensors": released_images.weights})
    hub.repositories["lab/net"].is_private = True
    with pytest.raises(UserError, match=r"does not exist or is private.*HF_TOKEN"):
        models.load("hf://lab/net")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert load_predictor("hf://lab/net").class_names


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("hf://lab/missing", "does not exist or is private"),
        ("hf://lab/net@v9", "has no revision v9"),
        ("hf://lab/net/other.pth", "has no other.pth"),
        ("hf://lab/net", "has no model.safetensors or best.safetensors"),
        ("hf://net", "expected a model repository"),
        ("hf://datasets/lab/net", "expected a model repository"),
        ("hf://lab/a b", "not a valid repository name"),
    ],
)
def test_bad_hub_path_gives_one_error(uri, cause, hub, tmp_path):
    publish_files(hub, "lab/net", {})
    (line,) = invoke_cli("export", uri, tmp_path / "out", status=2).splitlines()
    assert line.startswith(f"error: {uri}: ")
    assert cause in line
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_hf_upload_publishes_the_directory(hub, released_images, tmp_path):
    directory = tmp_path / "repository"
    invoke_cli("export", released_images.weights, directory, "card.repository=lab/net")
    variables = get_hub_variables(hub, tmp_path / "home")
    run_process(sys.executable, "-m", "huggingface_hub.cli.hf", "upload", "lab/net", directory, **variables)
    assert hub.repositories["lab/net"].get_files() == {path.name: path.read_bytes() for path in directory.iterdir()}
    (code,) = extract_code_blocks(directory / "README.md", "python")
    exec(code, {})
    assert hub.count_downloads() == 1


@pytest.mark.exhaustive
def test_two_ranks_finetune_from_one_download(hub, released_images, tmp_path):
    publish_files(hub, "lab/net", {"model.safetensors": released_images.weights})
    arguments = ["train/imagenet_s.py", "finetune", "--data", released_images.directory / "data"]
    arguments += ["--out", tmp_path / "run", "train.init=hf://lab/net", "train.steps=2", "train.workers=0"]
    run_process(*build_launch_command(2), *arguments, **get_hub_variables(hub, tmp_path / "home"))
    assert hub.count_downloads() == 1
    assert "Starting from hf://lab/net@" in (tmp_path / "run/train.log").read_text()
    assert "init: hf://lab/net\n" in (tmp_path / "run/config.yaml").read_text()
