"""A table as people save it gives the values of the plain table, or an error that names the cause."""

import numpy as np
import pytest

from segwright.common.errors import UserError
from segwright.data.bevcar.calibration import read_calibration
from segwright.data.bevcar.rig.tables import read_ego_poses, read_radar_table
from segwright.data.esr.streams import StreamConfig, open_recording
from segwright.data.io.table_syntax import BLOCK_SIZE
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.readers import read_cloud, read_table
from segwright.data.minkowski.readers.text import is_text_cloud
from segwright.data.smnet.frame_files import read_intrinsics
from segwright.data.smnet.layouts import read_layout


def read_cloud_rows(path, **settings):
    cloud = read_cloud(path, DataConfig(**settings), with_labels=True)
    return np.column_stack([cloud.points, cloud.labels])


def read_event_rows(path, **settings):
    chunks = open_recording(path, StreamConfig(width=64, height=48, **settings)).iterate_chunks()
    x, y, t, p = np.concatenate([np.stack(chunk) for chunk in chunks], axis=1)
    return np.column_stack([t / 1e6, x, y, p])


def read_pose_rows(path):
    poses = read_ego_poses(path, ["0", "1", "2"])
    return np.array([[int(frame), *pose[:3, 3], pose[0, 0], 0, 0, 0] for frame, pose in poses.items()])


CLOUD_ROWS = [[0.5, 10.5, 20.25, 0], [1.5, -10.5, 20.5, 1], [2.75, 11.5, 21.5, 2]]
RADAR_ROWS = [[-22.5, 1.5, 0.5, 10, 0, 2.5], [4, 4.5, 0.5, 20, 7.5, 3], [5.5, 1, 0, -10, 1, 1]]
# Table type → its reader, the names of its columns, their units, and its rows
TABLES = {
    "cloud": (read_cloud_rows, "x y z label", "m m m -", CLOUD_ROWS),
    "events": (read_event_rows, "t x y p", "s px px -", [[0.000137, 41, 16, 0], [0.25, 14, 20, 1], [1.5, 55, 46, 0]]),
    "radar": (read_radar_table, "x y z rcs vx vy", "m m m dBsm m/s m/s", RADAR_ROWS),
    "poses": (
        read_pose_rows,
        "frame x y z qw qx qy qz",
        "- m m m - - - -",
        [[i, i + 0.5, 0.25, 0, 1, 0, 0, 0] for i in range(3)],
    ),
}


def add_cells(rows, before=None, after=None):
    return [([before[i]] if before else []) + row + ([after[i]] if after else []) for i, row in enumerate(rows)]


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def add_units(rows, units, template):
    names = [name if unit == "-" else template.format(name, unit) for name, unit in zip(rows[0], units, strict=True)]
    return [names, *rows[1:]]


# Each takes the rows, including the header, and the units.
VARIANTS = {
    "pipes": lambda rows, _: join_rows(rows, "|"),
    "markdown": lambda rows, _: "".join(
        f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    ),
    "aligned tabs": lambda rows, _: join_rows(rows, "\t\t"),
    "bracketed units": lambda rows, units: join_rows(add_units(rows, units, "{} [{}]")),
    "units between spaces": lambda rows, units: join_rows(add_units(rows, units, "{} ({})"), " "),
    "unit suffixes": lambda rows, units: join_rows(add_units(rows, units, "{}_{}"), ";"),
    "row of units": lambda rows, units: join_rows([rows[0], units, *rows[1:]]),
    "titles": lambda rows, _: "Survey 12 03 2026\nsite,7\n\n" + join_rows(rows),
    "comments": lambda rows, _: "# x y z t in meters\n" + join_rows(rows[:2]) + "# 1,2,3,4\n" + join_rows(rows[2:]),
    "numpy header": lambda rows, _: f"# {' '.join(rows[0])}\n" + join_rows(rows[1:]),
    "header after a colon": lambda rows, _: "# Columns: " + join_rows(rows, " "),
    "quoted decimal commas": lambda rows, _: join_rows([[f'"{c.replace(".", ",")}"' for c in row] for row in rows]),
    "decimal commas": lambda rows, _: join_rows(rows, ";").replace(".", ","),
    "pandas index": lambda rows, _: join_rows(add_cells(rows, ["", "0", "1", "2"]), "\t"),
    "pandas index between spaces": lambda rows, _: join_rows(add_cells(rows, ["", "0", "1", "2"]), " "),
    "text first": lambda rows, _: join_rows(add_cells(rows, ["name", "P0", '"a, b"', "P 2"])),
    "hash ids": lambda rows, _: join_rows(add_cells(rows, ["id", "#1", "#2", "#3"])),
    "sparse note": lambda rows, _: join_rows(add_cells(rows, after=["note", "", '"two\nlines"', '5" pipe'])),
    "note with spaces": lambda rows, _: join_rows(add_cells(rows, after=["note", "ok", "look at 2", ""]), " "),
    "empty border": lambda rows, _: ",,\n" + join_rows(add_cells(rows, [""] * 4, [""] * 4)) + ",,,,\n",
    "repeated header": lambda rows, _: join_rows([*rows[:2], rows[0], *rows[2:]]),
}


def write_text(directory, text, encoding="utf-8"):
    path = directory / "table.csv"
    path.write_bytes(text.encode(encoding))
    return path


def format_rows(table_type):
    _, names, _, rows = TABLES[table_type]
    return [names.split(), *([f"{value:g}" for value in row] for row in rows)]


@pytest.mark.parametrize("table_type", TABLES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_plain_values(table_type, variant, tmp_path):
    read_rows, _, units, expected = TABLES[table_type]
    path = write_text(tmp_path, VARIANTS[variant](format_rows(table_type), units.split()))
    np.testing.assert_array_equal(read_rows(path), expected)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("column_count", [3, 4])
def test_labeled_copy_of_a_variant_is_read_back(variant, column_count, tmp_path):
    rows = [row[:column_count] for row in format_rows("cloud")]
    path = write_text(tmp_path, VARIANTS[variant](rows, ["m", "m", "m", "-"][:column_count]))
    read_table(path, DataConfig()).write_copy(tmp_path / "copy.csv", "label", np.array([7, 8, 9]))
    expected = np.column_stack([np.array(CLOUD_ROWS)[:, :3], [7, 8, 9]])
    np.testing.assert_array_equal(read_cloud_rows(tmp_path / "copy.csv"), expected)


@pytest.mark.parametrize("table_type", TABLES)
@pytest.mark.parametrize("row_index", [1, 3])
@pytest.mark.parametrize("cells", [["?"], [""], ["#REF!"], [], ["1", "2"]])
def test_damaged_row_is_reported_with_its_line_number(table_type, row_index, cells, tmp_path):
    rows = format_rows(table_type)
    rows[row_index][1:2] = cells
    with pytest.raises(UserError, match=rf"table\.csv: .*line {row_index + 1} "):
        TABLES[table_type][0](write_text(tmp_path, join_rows(rows)))


@pytest.mark.parametrize("table_type", TABLES)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_encoding_is_named_as_the_cause(table_type, encoding, tmp_path):
    with pytest.raises(UserError, match="not UTF-8"):
        TABLES[table_type][0](write_text(tmp_path, join_rows(format_rows(table_type), "\t"), encoding))


@pytest.mark.parametrize(
    "text",
    [
        "# Coordinates: X Y Z\n{0} {1} {2} {3}\n",
        "# coordinates x y z\n{0} {1} {2} {3}\n",
        "# lidar x y z\n{0} {1} {2} {3}\n",
        "# x y z in meters\n{0} {1} {2} {3}\n",
        "Höhe über Grund\n{0} {1} {2} {3} # ok\n",
        "x y z return number label intensity\n{0} {1} {2} 1 {3} 100\n",
        "\tx\ty\tz\tnote\tlabel\n9\t{0}\t{1}\t{2}\t\t{3}\n",
        "0,1,2,3\n{0},{1},{2},{3}\n",
        ",0,1,2,3\n9,{0},{1},{2},{3}\n",
        "\nP1,{0},{1},{2},{3}\n",
    ],
)
def test_cloud_columns_are_not_shifted(text, tmp_path):
    header, _, row_template = text.partition("\n")
    path = write_text(tmp_path, header + "\n" + "".join(row_template.format(*row) for row in CLOUD_ROWS), "cp1252")
    np.testing.assert_array_equal(read_cloud_rows(path), CLOUD_ROWS)


@pytest.mark.parametrize(
    ("table_type", "text", "expected"),
    [
        ("cloud", "x [mm],y [cm],z (ft),label\n1500,250,10,1\n2,0,0,\n", [[1500, 2500, 3048, 1], [2, 0, 0, -1]]),
        ("cloud", "scale 1 1 1\noffset 0 0 0\nx_m y z label\n1\t2\t3\t4\n5 6 7 8\n", [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ("cloud", "1\n1 2 3 4\n1\n5 6 7 8\n", [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ("cloud", "x y z [mm] label\n1500 250 10 1\n", [[1500, 250, 10, 1]]),
        ("events", "Time [msec],x,y,p\n1500,2,3,True\n", [[1.5, 2, 3, 1]]),
        ("radar", "x_cm,y_cm,rcs [m²],vx [km/h],vy [mph]\n150,50,100,36,10\n", [[1.5, 0.5, 0, 20, 10, 4.4704]]),
        ("radar", "# no returns\nx,y,z,rcs,vx,vy\n", np.zeros((0, 6))),
    ],
)
def test_units_and_metadata_are_interpreted(table_type, text, expected, tmp_path):
    np.testing.assert_allclose(TABLES[table_type][0](write_text(tmp_path, text)), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("table_type", "text", "message"),
    [
        ("cloud", "x [deg],y [deg],z [m],label\n8.5,47.1,400,1\n", "longitude and latitude"),
        ("cloud", "x [mm],y [cm],z,label\n8.5,47.1,400,1\n", "different units for two axes"),
        ("cloud", "lon,lat,alt,label\n8.5,47.1,400,1\n", "are longitude and latitude"),
        ("cloud", "x [px],y [px],z,label\n8.5,47.1,400,1\n", "column x has the unit px"),
        ("cloud", "x y z scan angle label point source\n1 2 3 4 5 6\n", "ambiguous.*data.columns"),
        ("cloud", "# x y z\n0 0.5 2 3.5\n1 0.5 2 3.5\n", "ambiguous.*data.columns"),
        ("cloud", "".join(f"{index} 0.5 2.5 3.5\n" for index in range(9)), "counts the rows"),
        ("cloud", "x,y,label\n1,2,3\n", "no columns x, y and z"),
        ("cloud", ("0.5 " * 40 + "\n") * 3, "Transpose"),
        ("cloud", "x y z label\n1 2 3 4\n5\n", "line 3 "),
        ("cloud", "x,y,z,x\n1,2,3,4\n", "more than one column x"),
        ("cloud", 'x,y,z,label\n"1,234",2.5,3,1\n', "line 2 .* thousands"),
        ("cloud", "x;y;z;label\n1.234,5;2,5;3;1\n", "line 2 .* thousands"),
        ("cloud", "x,y,z,label\n1,2,3,ground\n", "label does not contain one integer"),
        ("cloud", "1.5 2.5\n1 2 3\n1 2 3\n", "line 1 "),
        ("cloud", 'x,y,z,label\n"1,234",5,3,1\n845,5,3,1\n', "1,234 in column x may have thousands"),
        ("events", "t_us;x;y;p\n1.000;2;3;1\n2.370;2;3;1\n", "1.000 in column t may have thousands"),
        ("events", "t [min],x,y,p\n0.00001,2,3,1\n", "unit min"),
        ("events", "t [ticks],x,y,p\n0.00001,2,3,1\n", "unit ticks.*stream.time_unit"),
        ("radar", "range,azimuth,elevation,rcs,u,v\n1,2,3,4,5,6\n", "no column x, y"),
        ("radar", "x,y,z,rcs,vx [rpm],vy\n1,2,3,4,5,6\n", "vx has the unit rpm"),
        ("radar", "x,y,z,rcs,vx,vy\n1,2,nan,4,5,6\n2,3,nan,4,5,6\n", "z has no finite value"),
        ("radar", "x,y,z,rcs,vx,vy\n1:2:3:4:5:6\n", "line 2 "),
        ("poses", "frame,x,y,z,qw,qx,qy,qz\n0,1,0,0,1,0,0,0\n00,2,0,0,1,0,0,0\n", "different rows for the frame 0"),
    ],
)
def test_ambiguous_table_is_rejected(table_type, text, message, tmp_path):
    with pytest.raises(UserError, match=rf"table\.csv: .*{message}"):
        TABLES[table_type][0](write_text(tmp_path, text))


def test_configured_columns_resolve_an_ambiguous_header(tmp_path):
    path = write_text(tmp_path, "x y z scan angle label point source\n1 2 3 4 5 6\n")
    assert read_cloud_rows(path, columns="x,y,z,angle,label,source").tolist() == [[1, 2, 3, 5]]


def test_rows_and_line_numbers_continue_across_blocks(tmp_path):
    row = f'1.5,2,3,4,"{"a" * 500}\n{"b" * 500}"\n'
    row_count = 2 * BLOCK_SIZE // len(row)
    text = "x,y,z,label,note\n" + row * row_count
    assert read_cloud_rows(write_text(tmp_path, text)).tolist() == [[1.5, 2, 3, 4]] * row_count
    with pytest.raises(UserError, match=f"line {2 * row_count + 2} has 2 cells"):
        read_cloud_rows(write_text(tmp_path, text + "1,2\n"))


@pytest.mark.parametrize(("header", "row"), [("x y z return number", "1.5  2 3 4"), ("x;y;z;label", "1,5;2;3;4")])
def test_labeled_copy_continues_across_blocks(header, row, tmp_path):
    labels = np.arange(3 * BLOCK_SIZE // len(row) // 2)
    path = write_text(tmp_path, header + f"\n{row}" * len(labels))
    read_table(path, DataConfig()).write_copy(tmp_path / "copy.csv", "label", labels)
    actual = read_cloud_rows(tmp_path / "copy.csv")
    assert (actual[:, :3] == [1.5, 2, 3]).all()
    np.testing.assert_array_equal(actual[:, 3], labels)


def test_unclosed_quote_hides_no_row(tmp_path):
    path = write_text(tmp_path, 'x,y,z,label,note\n1,2,3,4,"open\n5,6,7,8,b\n')
    assert read_cloud_rows(path).tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("name|x|y|z\nP0|1|2|3\n", "utf-8", True),
        ("1 2 3\n", "utf-16", True),
        ("area_1/room 2.txt\nroad 128 64 128\n", "utf-8", False),
    ],
)
def test_tables_are_distinguished_from_lists(text, encoding, expected, tmp_path):
    assert is_text_cloud(write_text(tmp_path, text, encoding)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Camera 2\n500,5 0 320\n0 500 240\n0 0 1\n",
        "K = [500.5 0 320; 0 500 240; 0 0 1];",
        "% depth\n[[500.5, 0, 320],\n [0, 500, 240],\n [0, 0, 1]]",
        '"500,5",0,320\n0,500,240\n0,0,1\n',
        "500.5,0,320,0,500,240,0,0,1",
    ],
)
def test_matrix_spellings_give_the_same_intrinsics(text, tmp_path):
    assert read_intrinsics(write_text(tmp_path, text)).tolist() == [[500.5, 0, 320], [0, 500, 240], [0, 0, 1]]


def test_tum_poses_follow_their_header(tmp_path):
    for name in ("rgb", "depth"):
        (tmp_path / f"{name}.txt").write_text(f"# timestamp filename\n2.5 {name}/a b.png\n")
        (tmp_path / name).mkdir()
        (tmp_path / name / "a b.png").touch()
    (tmp_path / "groundtruth.txt").write_text("# trajectory\n# timestamp tx ty tz qx qy qz qw\n2.5 1 2 3 0 0 0.6 0.8\n")
    expected = read_layout(tmp_path, 1)
    assert expected.depth_paths == [tmp_path / "depth/a b.png"]
    (tmp_path / "groundtruth.txt").write_text(
        "time [ms],qw,qx,qy,qz,x [cm],y [cm],z [cm]\n2500,0.8,0,0,0.6,100,200,300\n"
    )
    np.testing.assert_allclose(read_layout(tmp_path, 1).poses, expected.poses, equal_nan=False)


OPENCV_CALIBRATION = """%YAML:1.0
---
cameras:
  front:
    pose: [0, 0, 1, 1.7, -1, 0, 0, 0, 0, -1, 0, 1.5, 0, 0, 0, 1]
    intrinsics: !!opencv-matrix
      rows: 3
      cols: 3
      dt: d
      data: [900., 0., 8.e+02, 0., 901., 450., 0., 0., 1.]
    distortion: {rows: 1, cols: 4, data: [0.25, 0, 0, 0]}
radars:
"""


def test_calibration_accepts_opencv_matrices_and_no_radars(tmp_path):
    (tmp_path / "calibration.yaml").write_text(OPENCV_CALIBRATION)
    calibration = read_calibration(tmp_path / "calibration.yaml")
    camera = calibration.cameras["front"]
    assert camera.intrinsics == [[900, 0, 800], [0, 901, 450], [0, 0, 1]]
    assert camera.pose == [[0, 0, 1, 1.7], [-1, 0, 0, 0], [0, -1, 0, 1.5], [0, 0, 0, 1]]
    assert camera.distortion == (0.25, 0, 0, 0)
    assert calibration.radars == {}
