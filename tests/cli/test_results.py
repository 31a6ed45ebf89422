"""The report of `segwright evaluate --out`, and `segwright compare`."""

import json
import re
import shutil
from html.parser import HTMLParser
from itertools import product

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from segwright.evaluate.report.sample_counts import SampleCounts
from segwright.metrics import bootstrap
from support.commands import invoke_cli
from support.tasks import TASK_CASES

MARKUP_NAME = '<img src=x onerror="alert(1)"> | [a](b) {{7*7}}'  # has HTML, Markdown and Jinja syntax
RESAMPLING_UNITS = {
    "bevcar": "scene",
    "esr": "recording",
    "imagenet_s": "image",
    "minkowski": "scene",
    "smnet": "floor",
}
PRIMARY_SCORES = {"bevcar": "vehicle_iou", "esr": "mse", "imagenet_s": "miou", "minkowski": "miou", "smnet": "miou"}


class ParsedPage(HTMLParser):
    """The tags, the URLs and event handlers, and the text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") or name.startswith("on")]

    def handle_data(self, data):
        self.text += data


def run_evaluate(task_name, weights, data_root, output_directory, *extra_arguments):
    """Return the contents of result.json."""
    arguments = [*TASK_CASES[task_name].evaluate_settings, *extra_arguments]
    invoke_cli("evaluate", task_name, weights, data_root, "--out", output_directory, *arguments)
    return json.loads((output_directory / "result.json").read_text())


def read_group_sums(directory):
    """Return the score names, and numerators and denominators of shape (group_count, score_count), from samples.npz."""
    with np.load(directory / "samples.npz") as file:
        metadata = json.loads(file["about"][()])
        group_names, group_indices = np.unique(metadata["groups"], return_inverse=True)
        numerators, denominators = np.zeros((2, len(group_names), len(metadata["columns"])))
        indices = (group_indices[file["sample"]], file["column"])
        np.add.at(numerators, indices, metadata["scale"] * file["numerator"])
        np.add.at(denominators, indices, file["denominator"])
    return metadata["columns"], numerators, denominators


def compute_exact_radius_bounds(first_directory, second_directory):
    """Return {score: (min_radius, max_radius)} for the documented interval, by enumerating every resample of groups.

    The bounds are the 93 % and 97 % quantiles: the 95 % one, plus or minus four standard errors of 2,000 random draws.
    Scores that are undefined in a group are skipped.
    """
    names, *first_sums = read_group_sums(first_directory)
    _, *second_sums = read_group_sums(second_directory)
    group_count = len(first_sums[0])
    resamples = np.array(list(product(range(group_count), repeat=group_count)))
    student_factor = stats.t.ppf(0.975, group_count - 1) / stats.norm.ppf(0.975) / np.sqrt(1 - 1 / group_count)
    bounds = {}
    for column in np.flatnonzero((first_sums[1] > 0).all(0) & (second_sums[1] > 0).all(0)):
        errors = np.zeros(len(resamples))
        for sign, (numerators, denominators) in ((-1, first_sums), (1, second_sums)):
            resampled_scores = numerators[resamples, column].sum(1) / denominators[resamples, column].sum(1)
            errors += sign * (resampled_scores - numerators[:, column].sum() / denominators[:, column].sum())
        bounds[names[column]] = student_factor * np.quantile(np.abs(errors), [0.93, 0.97], method="inverted_cdf")
    return bounds


def assert_self_contained_report(path):
    page = ParsedPage(path)
    assert len(page.links) >= 2
    assert all(link.startswith("data:image/") for link in page.links)
    assert {"script", "link", "iframe"}.isdisjoint(page.tags)
    assert not re.search(r"url\(|@import", page.text)
    for heading in ("Scores and slices", "Confusion matrix", "Worst samples", "Best samples", "Protocol"):
        assert heading in page.text


def simulate_group_sums(generator, scene_count, frame_count):
    """Return the sums by scene of two models, for three classes of which one is rare. A scene's frames are similar."""
    scene_sizes = generator.lognormal(0, 0.5, (scene_count, 3))
    is_present = generator.random((scene_count, 3)) < [1, 1, 0.5]
    unions = (scene_sizes * is_present).repeat(frame_count, 0)
    base_ious = generator.beta(4, 3, (scene_count, 1))
    sample_indices, column_indices = unions.nonzero()
    group_sums = []
    for iou_gain in (0, 0.02):
        scene_ious = base_ious + iou_gain + generator.normal(0, 0.05, (scene_count, 3))
        frame_ious = scene_ious.repeat(frame_count, 0) + generator.normal(0, 0.02, unions.shape)
        counts = SampleCounts(
            unit="scene",
            names=[],
            groups=np.arange(scene_count).repeat(frame_count),
            columns=["a", "b", "c"],
            means={},
            protocol_settings={},
            sample=sample_indices,
            column=column_indices,
            numerator=(frame_ious.clip(0, 1) * unions)[sample_indices, column_indices],
            denominator=unions[sample_indices, column_indices],
        )
        group_sums.append(counts.sum_by_group()[1])
    return group_sums


def test_sample_counts_reproduce_scores_and_report_is_self_contained(task, trained_run_directory, tmp_path):
    task_name, root = task
    first = run_evaluate(task_name, trained_run_directory, root, tmp_path / "a")
    second = run_evaluate(task_name, min((trained_run_directory / "checkpoints").iterdir()), root, tmp_path / "b")
    report = json.loads(invoke_cli("compare", tmp_path / "a", tmp_path / "b", tmp_path / "a", "--format", "json"))
    rows, self_comparison_rows = (comparison["scores"] for comparison in report["comparisons"])
    assert report["samples"] == first["samples"]
    assert report["resampled_by"] == RESAMPLING_UNITS[task_name]
    assert PRIMARY_SCORES[task_name] in rows
    for name, row in rows.items():
        assert (row["baseline"], row["value"]) == pytest.approx((first["scores"].get(name), second["scores"].get(name)))
        if name in first["scores"] and name in second["scores"]:
            assert row["difference"] == pytest.approx(second["scores"][name] - first["scores"][name], abs=1e-9)

    radius_bounds = compute_exact_radius_bounds(tmp_path / "a", tmp_path / "b")
    assert any(min_radius > 0 for min_radius, _ in radius_bounds.values())
    for name, (min_radius, max_radius) in radius_bounds.items():
        row = rows[name]
        rounding_error = 1e-5 * (abs(row["baseline"]) + abs(row["value"]))  # sums are float32
        for radius in (row["difference"] - row["low"], row["high"] - row["difference"]):
            assert min_radius - rounding_error <= radius <= max_radius + rounding_error, name
    assert any(row["difference"] and row["low"] < row["high"] for row in rows.values() if row["low"] is not None)
    for row in self_comparison_rows.values():
        assert {row["difference"], row["low"], row["high"]} <= {0, None}
    assert_self_contained_report(tmp_path / "a/report.html")


def test_markup_in_names_is_escaped(demo_artifacts, tmp_path):
    class_names = json.dumps({1: MARKUP_NAME, 2: "floor", 3: "c", 5: "d", 7: "e"})
    cloud_path = shutil.copy(
        demo_artifacts.get_data_root("minkowski") / "train/scene0011_00.ply", tmp_path / "<b>é.ply"
    )
    run_evaluate(
        "minkowski",
        demo_artifacts.get_run_directory("minkowski"),
        cloud_path,
        tmp_path / "a",
        f"data.classes={class_names}",
    )
    page = ParsedPage(tmp_path / "a/report.html")
    assert MARKUP_NAME in page.text
    assert "<b>é.ply" in page.text
    assert all(link.startswith("data:image/") for link in page.links)
    output = invoke_cli("compare", tmp_path / "a", tmp_path / "a", "--format", "markdown")
    assert r'| \<img src=x onerror="alert(1)"\> \| \[a\](b) {{7\*7}}\_iou |' in output
    assert "One scene gives no interval" in output


def test_compare_rejects_different_samples_and_protocols(demo_artifacts, tmp_path):
    root = demo_artifacts.get_data_root("imagenet_s")
    weights = demo_artifacts.get_run_directory("imagenet_s")
    relabeled_root = shutil.copytree(root, tmp_path / "relabeled")
    mask_path = min(relabeled_root.glob("validation-segmentation/*/*"))
    Image.new("RGB", Image.open(mask_path).size).save(mask_path)
    run_evaluate("imagenet_s", weights, root, tmp_path / "a")
    for data_root, arguments, expected_message in [
        (root, ["--split", "train"], "it has other samples: 25 against 5"),
        (relabeled_root, [], f"the ground truth of {mask_path.parent.name}/{mask_path.stem} differs"),
        (root, ["data.short_side=64"], "data.short_side is 64, not 96"),
    ]:
        run_evaluate("imagenet_s", weights, data_root, tmp_path / "b", "--force", *arguments)
        assert expected_message in invoke_cli("compare", tmp_path / "a", tmp_path / "b", status=2)
    assert "miou" in invoke_cli("compare", tmp_path / "a", tmp_path / "b", "--vary", "data.short_side")
    assert "samples.npz: no such file" in invoke_cli("compare", tmp_path / "a", root, status=2)


@pytest.mark.parametrize("file_name", ["report.html", "samples.npz", "overview.png"])
def test_unrelated_file_is_not_overwritten(file_name, demo_artifacts, tmp_path):
    (tmp_path / file_name).write_text("user data")
    arguments = [
        "evaluate",
        "imagenet_s",
        demo_artifacts.get_run_directory("imagenet_s"),
        demo_artifacts.get_data_root("imagenet_s"),
        "--out",
        tmp_path,
    ]
    assert f"{file_name}: exists" in invoke_cli(*arguments, status=2)
    assert (tmp_path / file_name).read_text() == "user data"


@pytest.mark.parametrize("scene_count", [5, 40])
def test_intervals_cover_the_true_difference(scene_count, monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 300)
    generator = np.random.default_rng(0)
    mean_columns = [[0, 1, 2]]
    population_sums = simulate_group_sums(generator, 50_000, 10)
    first, second = (bootstrap.compute_ratio_scores(sums.sum(0), mean_columns) for sums in population_sums)
    true_differences = second - first
    intervals = [
        bootstrap.compute_paired_intervals(simulate_group_sums(generator, scene_count, 10), mean_columns, seed)[0]
        for seed in range(400)
    ]
    lower_bounds, upper_bounds = np.moveaxis(intervals, 1, 0)
    is_covered = (lower_bounds <= true_differences) & (true_differences <= upper_bounds)
    coverage = is_covered.sum(0) / np.isfinite(lower_bounds).sum(0)
    assert coverage.tolist() == pytest.approx([0.95] * 4, abs=0.035)  # three standard errors
