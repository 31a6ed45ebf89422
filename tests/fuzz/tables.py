"""Text tables, for each reader that is built on `data/io/text_table.py`."""

from functools import partial

from fuzz.clouds import read_and_copy_cloud
from fuzz.driver import FuzzInput
from fuzz.events import draw_event_reader
from fuzz.mutation import apply_mutations, mutate_bytes, mutate_text
from segwright.data.bevcar.rig.boxes import BOX_COLUMNS, read_boxes
from segwright.data.bevcar.rig.tables import POSE_COLUMNS, read_ego_poses, read_radar_table
from segwright.data.minkowski.readers.text import is_text_cloud
from segwright.data.smnet.frame_files import read_pose

_PREAMBLES = ["# scan 3", "// x y z", "origin 1 2 3", "3", "", "point cloud data", "% a, b", "---|---", "m m m", "```"]
_TITLE_FORMATS = ["{} [m]", "{} (cm)", "{}_mm", "{} in s", '"{}"', "{}@34", "{}/deg", "the {}", "", "{0}{0}"]


def generate_table(generator):
    """Return a `FuzzInput` with a random reader, and random delimiters, header, preamble and encoding."""
    name, titles, read_file = generator.choice(
        [
            ("cloud.txt", ["x", "y", "z"], read_and_copy_cloud),
            ("cloud.pts", ["x", "y", "z", "label"], read_and_copy_cloud),
            ("cloud.csv", ["x", "y", "z", "r", "g", "b", "label"], read_and_copy_cloud),
            ("cloud.tsv", ["index", "x", "y", "z", "class", "note"], read_and_copy_cloud),
            ("unknown.txt", ["x", "y", "z"], is_text_cloud),
            ("events.txt", ["t", "x", "y", "p"], draw_event_reader(generator)),
            ("events.csv", ["x", "y", "time_us", "p", "note"], draw_event_reader(generator)),
            ("radar.csv", ["x", "y", "z", "rcs", "vx", "vy"], read_radar_table),
            ("poses.csv", POSE_COLUMNS, partial(read_ego_poses, frames=["0"])),
            ("boxes.csv", BOX_COLUMNS, read_boxes),
            ("pose.txt", ["a", "b", "c", "d"], read_pose),
        ]
    )
    is_matrix = read_file is read_pose
    row_count = 4 if is_matrix else generator.choice([0, 1, 2, 5, 5, 40])
    rows = [[_draw_cell(generator, title, index) for title in titles] for index in range(row_count)]
    if is_matrix:
        rows = [["1.0" if row == column else "0" for column in range(4)] for row in range(4)]
    delimiter = generator.choice([",", ", ", ";", "\t", "\t\t", " ", "  ", "|"])
    lines = [delimiter.join(row) for row in rows]
    if delimiter in (";", "\t") and generator.random() < 0.3:
        lines = [line.replace(".", ",") for line in lines]
    if generator.random() < 0.75:
        formats = [generator.choice(_TITLE_FORMATS) if generator.random() < 0.06 else "{}" for _ in titles]
        header = delimiter.join(text.format(title) for text, title in zip(formats, titles, strict=True))
        lines.insert(0, generator.choice(["", "", "", "# ", "//"]) + header)
    for _ in range(generator.choice([0, 0, 1, 2])):
        lines.insert(generator.randrange(2), generator.choice(_PREAMBLES))
    encoding = generator.choices(["utf-8", "utf-8-sig", "utf-16"], [40, 5, 1])[0]
    contents = (generator.choice(["\n", "\n", "\r\n", "\r"]).join(lines) + generator.choice(["", "\n"])).encode(
        encoding
    )
    return FuzzInput(name, apply_mutations(generator, contents, *[mutate_text] * 4, mutate_bytes), read_file)


def _draw_cell(generator, title, row_index):
    match title:
        case "t" | "time_us" | "frame" | "index":
            return str(row_index)
        case "qw" | "yaw":
            return "1.0"
        case "qx" | "qy" | "qz":
            return "0"
        case "p":
            return generator.choice(["0", "1"])
        case "class" | "note":
            return generator.choice(["car", "car", '"a, b"', '"a\nb"', "é", "7"])
        case "z" | "rcs":
            return f"{generator.uniform(-9, 9):.2f}"
    return str(generator.randrange(1, 20))
