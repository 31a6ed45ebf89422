"""ROS bags through `prepare`, `predict` and `read_bag`."""

import io
import sqlite3
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy.spatial.transform import Rotation

from segwright import UserError, load_predictor, read_bag
from segwright.data.bevcar.poses import transform_points
from segwright.data.bevcar.rig.layout import find_scenes
from support.commands import invoke_cli
from support.rig import FRAME_NUMBERS, create_camera

pytest.importorskip("rosbags")
from support.bags import BagBuilder, convert_rig, to_nanoseconds

FRAME_TIMES = [0.1, 0.2, 0.3, 0.4]
CAMERA_DELAYS = {"front": 0, "rear": 0.02}
RADAR_DELAY = -0.03
CAMERA_POSES = {name: np.array(create_camera(yaw, (64, 40), 40)["pose"]) for name, yaw in [("front", 0), ("rear", 180)]}
INTRINSICS = np.array([[40.0, 0, 32], [0, 40, 20], [0, 0, 1]])
FRONT_TOPIC = "/camera/front/image/compressed"
REAR_TOPIC = "/camera/rear/image/compressed"
RADAR_TOPIC = "/radar/bumper/points"
LANDMARK = np.array([[500_020.0, 4_000_005, 0.5]])  # in the world, at UTM magnitudes
BOX_SIZE = [4.5, 1.9, 1.6]


def create_level_pose(x, y, z, yaw):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("z", yaw).as_matrix()
    pose[:3, 3] = x, y, z
    return pose


RADAR_POSE = create_level_pose(3, 0, 0.5, 0.3)


def get_ego_pose(seconds):
    return create_level_pose(500_000 + 15 * seconds, 4_000_000, 0, 0.2 * seconds)


def encode_jpeg(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(40, 64, 3), dtype=np.uint8)).save(file, "JPEG")
    return file.getvalue()


def create_records(dtype="<f4", **columns):
    return np.rec.fromarrays([np.array(values, dtype, ndmin=1) for values in columns.values()], names=list(columns))


@pytest.fixture
def drive():
    """A vehicle at 15 m/s with two cameras and a radar that measure at different times, a lidar, and one box."""
    builder = BagBuilder()
    builder.add_transform("/tf_static", 0, "base_link", "bumper", RADAR_POSE)
    for name, pose in CAMERA_POSES.items():
        builder.add_transform("/tf_static", 0, "base_link", name, pose)
        builder.add_camera_info(f"/camera/{name}/camera_info", name, (64, 40), INTRINSICS)
    for seconds in np.arange(0, 0.6, 0.07):
        builder.add_odometry(seconds, get_ego_pose(seconds))
    for index, seconds in enumerate(FRAME_TIMES):
        for name, delay in CAMERA_DELAYS.items():
            builder.add_compressed_image(f"/camera/{name}/image/compressed", seconds + delay, name, encode_jpeg(index))
        ((x, y, z),) = transform_points(LANDMARK, np.linalg.inv(get_ego_pose(seconds + RADAR_DELAY) @ RADAR_POSE))
        builder.add_cloud(RADAR_TOPIC, seconds + RADAR_DELAY, "bumper", create_records(x=x, y=y, z=z, RCS=7, vr=0))
        builder.add_cloud("/top/points", seconds, "top", create_records(x=1, y=1, z=1, intensity=3))
        builder.add_boxes(seconds, "odom", ["car"], [create_level_pose(*LANDMARK[0], 1)], [BOX_SIZE])
    return builder


def prepare_scene(path, *settings):
    """Return the only scene that `prepare` writes, and the command's output."""
    output = invoke_cli("prepare", "bevcar", path, path.parent / "rig", *settings)
    (scene,) = find_scenes(path.parent / "rig")
    return scene, output


def read_frames(path, **settings):
    return [arguments for _, arguments in read_bag(path, **settings)]


def assert_drive_is_reconstructed(scene, category="car"):
    assert scene.frames == [str(to_nanoseconds(seconds)) for seconds in FRAME_TIMES]
    assert list(scene.calibration.radars) == ["bumper"]
    np.testing.assert_allclose(scene.calibration.ego_from_cam, list(CAMERA_POSES.values()), atol=1e-8)
    for index, (frame, seconds) in enumerate(zip(scene.frames, FRAME_TIMES, strict=True)):
        assert scene.files["rear"][frame].read_bytes() == encode_jpeg(index)
        (sweep,) = scene.load_radar_sweeps(index, 1)
        np.testing.assert_allclose(sweep.world_from_ego, get_ego_pose(seconds), rtol=0, atol=1e-6)
        position = transform_points(sweep.points["bumper"][:, :3], sweep.world_from_ego @ RADAR_POSE)
        np.testing.assert_allclose(position, LANDMARK, rtol=0, atol=1e-4)
        expected = [get_ego_pose(seconds + CAMERA_DELAYS[name]) @ pose for name, pose in CAMERA_POSES.items()]
        np.testing.assert_allclose(sweep.world_from_ego @ scene.get_ego_from_cam(frame), expected, rtol=0, atol=1e-6)
        boxes = scene.load_boxes(frame)
        assert (boxes.categories, boxes.sizes.tolist()) == ([category], [BOX_SIZE])
        world_from_box = sweep.world_from_ego @ boxes.ego_from_box[0]
        np.testing.assert_allclose(world_from_box, create_level_pose(*LANDMARK[0], 1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "storage", "compression", "file_name"),
    [
        ("drive.bag", None, "LZ4", ""),
        ("drive", "SQLITE3", "FILE", ""),
        ("drive", "SQLITE3", "MESSAGE", ""),
        ("drive", "MCAP", "STORAGE", ""),
        ("drive", "MCAP", "NONE", "drive.mcap"),
    ],
)
def test_every_format_gives_the_same_compensated_scene(drive, tmp_path, name, storage, compression, file_name):
    path = drive.write(tmp_path / name, storage, compression)
    if file_name:
        path = (path / file_name).rename(tmp_path / file_name)
    scene, output = prepare_scene(path)
    assert_drive_is_reconstructed(scene, "7" if name == "drive.bag" else "car")
    assert f"camera front: {FRONT_TOPIC}, /camera/front/camera_info" in output
    assert f"radar bumper: {RADAR_TOPIC} (RCS, vr)" in output
    assert "not used: /top/points" in output
    assert "drive: 4 frames, 0 dropped" in output


def test_split_files_are_one_scene_unless_time_passes_between_them(drive, tmp_path):
    entries = drive.entries
    drive.entries = [entry for entry in entries if entry.seconds < 0.21]
    drive.write(tmp_path / "bags/drive_2023-11-14-22-13-20_0.bag")
    drive.entries = [entry for entry in entries if entry.seconds >= 0.21]
    drive.write(tmp_path / "bags/drive_2023-11-14-22-13-21_1.bag")
    assert_drive_is_reconstructed(prepare_scene(tmp_path / "bags")[0], "7")

    drive.entries = entries
    for entry in entries:
        entry.seconds += 60
    drive.write(tmp_path / "bags/drive_2023-11-14-22-14-20_2.bag")
    invoke_cli("prepare", "bevcar", tmp_path / "bags", tmp_path / "rig")
    assert len(find_scenes(tmp_path / "rig")) == 2


def test_dynamic_transforms_replace_odometry(drive, tmp_path):
    drive.remove("/odom")
    drive.remove("/tf_static")
    for seconds in np.arange(0, 0.6, 0.07):
        drive.add_transform("/tf", seconds, "map", "odom", create_level_pose(100 * seconds, 0, 0, 0))
        drive.add_transform("/tf", seconds, "/odom", "/base_link", get_ego_pose(seconds))
        for name, pose in (CAMERA_POSES | {"bumper": RADAR_POSE}).items():
            drive.add_transform("/tf", seconds, "base_link", name, pose)
    scene, output = prepare_scene(drive.write(tmp_path / "drive"))
    assert_drive_is_reconstructed(scene)
    assert "poses: transforms from base_link to odom" in output


def test_incomplete_frames_are_counted_by_prepare_and_yielded_by_read_bag(drive, tmp_path):
    drive.remove(FRONT_TOPIC, 0.19, 0.21)
    drive.remove(REAR_TOPIC, 0.3, 0.35)
    drive.remove(RADAR_TOPIC, 0.35)
    path = drive.write(tmp_path / "drive")
    scene, output = prepare_scene(path)
    assert scene.frames == [str(to_nanoseconds(0.1))]
    assert f"1 frames, 3 dropped: 1 with no message of {FRONT_TOPIC} within 0.05 s" in output
    sensors = [[*frame["images"], *frame["radar"]] for frame in read_frames(path, tolerance=0.055)]
    assert sensors == [["front", "rear", "bumper"], ["rear", "bumper"], ["front", "bumper"], ["front", "rear"]]
    assert len(prepare_scene(path, "bag.tolerance=0.2")[0].frames) == 4


@pytest.mark.slow
def test_predict_reports_the_dropped_frames(drive, weights_path, tmp_path):
    drive.remove(RADAR_TOPIC, 0.1)
    output = invoke_cli(
        "predict", "bevcar", weights_path, drive.write(tmp_path / "drive"), "--out", tmp_path / "output"
    )
    assert f"drive: 1 frames, 3 dropped: 3 with no message of {RADAR_TOPIC}" in output


def test_repeated_timestamps_are_counted(drive, tmp_path):
    drive.add_compressed_image(FRONT_TOPIC, FRAME_TIMES[0], "front", encode_jpeg(9))
    _, output = prepare_scene(drive.write(tmp_path / "drive"))
    assert f"1 of 5 messages of {FRONT_TOPIC} repeat an earlier timestamp" in output


def test_odometry_with_only_a_twist_is_no_source_of_poses(drive, tmp_path):
    values = {"pose": {"pose": {"orientation": {"w": 1}}}, "twist": {"twist": {"linear": {"x": 15}}}}
    for seconds in np.arange(0, 0.6, 0.02):
        drive.add("/wheels", "nav_msgs/Odometry", seconds, "odom", child_frame_id="base_link", **values)
    path = drive.write(tmp_path / "drive")
    assert_drive_is_reconstructed(prepare_scene(path)[0])
    with pytest.raises(UserError, match="/wheels has a speed but a constant pose"):
        read_frames(path, odometry="/wheels")
    drive.remove("/odom")
    assert "ego_pose" not in read_frames(drive.write(tmp_path / "wheels"))[0]


def test_base_link_above_a_moving_footprint_is_no_world_frame(drive, tmp_path):
    for seconds in np.arange(0, 0.6, 0.07):
        drive.add_transform("/tf", seconds, "base_link", "base_footprint", create_level_pose(0, 0, -seconds / 100, 0))
    for seconds, frame in zip(FRAME_TIMES, read_frames(drive.write(tmp_path / "drive")), strict=True):
        np.testing.assert_allclose(frame["ego_pose"], get_ego_pose(seconds), rtol=0, atol=0.01)


@pytest.mark.parametrize("pitch", [45, 70])
def test_camera_link_that_is_pitched_down_becomes_an_optical_frame(drive, tmp_path, pitch):
    pose = create_level_pose(-1, 0, 1, 0)
    pose[:3, :3] = Rotation.from_euler("ZY", [180, pitch], degrees=True).as_matrix()
    drive.add_transform("/tf_static", 0.01, "base_link", "rear", pose)
    actual = read_frames(drive.write(tmp_path / "drive"))[0]["calibration"]["cameras"]["rear"]["pose"]
    expected = pose @ [[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_camera_stamped_with_the_vehicle_frame_needs_another_frame(drive, tmp_path):
    def stamp_with_base_link(topic):
        for entry in drive.entries:
            if entry.topic == topic:
                entry.values["header"]["frame_id"] = "base_link"

    stamp_with_base_link(FRONT_TOPIC)
    assert_drive_is_reconstructed(prepare_scene(drive.write(tmp_path / "drive"))[0])
    stamp_with_base_link("/camera/front/camera_info")
    with pytest.raises(UserError, match="the camera front has the vehicle's frame_id base_link"):
        read_frames(drive.write(tmp_path / "other"))


def test_radar_is_discovered_after_an_empty_cloud(one_camera, tmp_path):
    one_camera.add_compressed_image("/eye/image/compressed", 0.1, "eye", encode_jpeg(0))
    one_camera.add_transform("/tf_static", 0, "base_link", "ars548", RADAR_POSE)
    one_camera.add("/ars548/points", "sensor_msgs/PointCloud2", 0, "ars548")
    one_camera.add_cloud("/ars548/points", 0.1, "ars548", create_records(x=4, y=3, rcs=9, range_rate=-10))
    (frame,) = read_frames(one_camera.write(tmp_path / "drive"))
    np.testing.assert_allclose(frame["radar"]["ars548"], [[4, 3, 0, 9, -8, -6]], atol=1e-5)


def test_azimuth_in_degrees_is_refused(one_camera, tmp_path):
    one_camera.add_compressed_image("/eye/image/compressed", 0, "eye", encode_jpeg(0))
    one_camera.add_transform("/tf_static", 0, "base_link", "radar", RADAR_POSE)
    one_camera.add_cloud("/radar/points", 0, "radar", create_records(range=[5, 5], azimuth=[2, -30]))
    with pytest.raises(UserError, match="expected an azimuth in radians, got 30"):
        read_frames(one_camera.write(tmp_path / "drive"))


def test_settings_override_the_discovery(drive, tmp_path):
    settings = [f"bag.cameras=tail:{REAR_TOPIC}", "bag.radars=/top/points", "bag.boxes=none", "bag.odometry=none"]
    drive.add_transform("/tf_static", 0, "base_link", "top", np.eye(4))
    scene, _ = prepare_scene(drive.write(tmp_path / "drive"), *settings, "bag.rate=5", "bag.vehicle_height=0.3")
    assert sorted(path.name for path in scene.directory.iterdir()) == ["calibration.yaml", "tail", "top"]
    assert scene.frames == [str(to_nanoseconds(seconds)) for seconds in (0.12, 0.32)]
    assert scene.calibration.ego_from_cam[0, 2, 3] == pytest.approx(2.3)


def test_other_clock_is_an_error_until_receive_times_are_used(drive, tmp_path):
    for entry in drive.entries:
        if entry.topic == RADAR_TOPIC:
            entry.values["header"]["stamp"]["sec"] = 37
    path = drive.write(tmp_path / "drive")
    assert "bag.timestamps=receive" in invoke_cli("prepare", "bevcar", path, tmp_path / "rig", status=2)
    assert not (tmp_path / "rig").exists()
    assert len(prepare_scene(path, "bag.timestamps=receive")[0].frames) == 4


def test_calibration_file_completes_a_bag_without_transforms(drive, tmp_path):
    drive.remove("/tf_static")
    path = drive.write(tmp_path / "bags/drive").parent
    output = invoke_cli("prepare", "bevcar", path, tmp_path / "rig", status=2)
    assert "give cameras.front.pose in a file bag.calibration=FILE" in output
    cameras = {name: {"pose": pose.tolist()} for name, pose in CAMERA_POSES.items()}
    calibration = {"cameras": cameras, "radars": {"bumper": {"pose": RADAR_POSE.tolist()}}}
    (path / "calibration.yaml").write_text(yaml.safe_dump(calibration))
    assert_drive_is_reconstructed(prepare_scene(path, f"bag.calibration={path / 'calibration.yaml'}")[0])


@pytest.fixture
def one_camera():
    """The calibration of one camera, whose frame has x forward like ROS's camera_link."""
    builder = BagBuilder()
    builder.add_transform("/tf_static", 0, "base_link", "eye", create_level_pose(1, 0, 1.5, 0))
    projection = [[30, 0, 31, 0], [0, 30, 21, 0], [0, 0, 1, 0]]
    lens = {"d": [0.02, 0.01, 0, 0], "distortion_model": "equidistant", "p": projection}
    builder.add_camera_info("/eye/camera_info", "eye", (64, 40), INTRINSICS, **lens)
    return builder


def tile_pixels(values, dtype=np.uint8):
    values = np.array(values, dtype, ndmin=3)
    return np.tile(values, (40 // values.shape[0], 64 // values.shape[1], 1))


@pytest.mark.parametrize(
    ("encoding", "pixels", "color"),
    [
        ("rgb8", tile_pixels([200, 100, 50]), [200, 100, 50]),
        ("bgra8", tile_pixels([50, 100, 200, 0]), [200, 100, 50]),
        ("mono16", tile_pixels([200 * 256], ">u2"), [200, 200, 200]),
        ("rgb16", tile_pixels([200 * 256, 100 * 256, 50 * 256], "<u2"), [200, 100, 50]),
        ("bayer_rggb8", tile_pixels([[[200], [100]], [[100], [50]]]), [200, 100, 50]),
        ("bayer_grbg8", tile_pixels([[[100], [200]], [[50], [100]]]), [200, 100, 50]),
        ("yuv422", tile_pixels([[[90, 81], [240, 81]]]), [254, 0, 0]),
        ("yuv422_yuy2", tile_pixels([[[81, 90], [81, 240]]]), [254, 0, 0]),
    ],
)
def test_raw_encodings_give_rgb(one_camera, tmp_path, encoding, pixels, color):
    one_camera.add_raw_image("/eye/image_raw", 0, "eye", pixels, encoding, padding=4)
    path = one_camera.write(tmp_path / "drive")
    scene, _ = prepare_scene(path)
    np.testing.assert_array_equal(scene.read_camera_image("eye", scene.frames[0]), tile_pixels(color))
    np.testing.assert_array_equal(read_frames(path)[0]["images"]["eye"], tile_pixels(color))


def test_one_topic_is_selected_for_a_camera_and_rectified_images_use_p(one_camera, tmp_path):
    one_camera.add_raw_image("/eye/image_rect_color", 0, "eye", tile_pixels([1, 2, 3]), "rgb8")
    one_camera.add_raw_image("/eye/image_mono", 0, "eye", tile_pixels([1]), "mono8")
    one_camera.add_raw_image("/eye/range", 0, "eye", tile_pixels([1], "<u2"), "16UC1")
    one_camera.add_compressed_image("/eye/image_raw/compressed", 0, "eye", encode_jpeg(0))
    path = one_camera.write(tmp_path / "drive")
    scene, output = prepare_scene(path)
    assert "camera eye: /eye/image_raw/compressed" in output
    (camera,) = scene.calibration.cameras.values()
    assert (camera.distortion_model, camera.distortion) == ("fisheye", (0.02, 0.01, 0, 0))
    np.testing.assert_allclose(camera.pose, [[0, 0, 1, 1], [-1, 0, 0, 0], [0, -1, 0, 1.5], [0, 0, 0, 1]], atol=1e-9)
    (camera,) = prepare_scene(path, "bag.cameras=/eye/image_rect_color")[0].calibration.cameras.values()
    assert (camera.intrinsics, camera.distortion) == ([[30, 0, 31], [0, 30, 21], [0, 0, 1]], ())


def test_radar_layouts_are_decoded_without_stored_definitions_and_lidars_are_not(one_camera, tmp_path):
    one_camera.add_compressed_image("/eye/image/compressed", 0, "eye", encode_jpeg(0))
    azimuth = np.arctan2(3, 4)
    clouds = {
        "cartesian": create_records(">f8", intensity=[9, 9], y=[3, np.nan], x=[4, 1], velocity=[10, 0]),
        "polar": create_records(Range=5, azimuth_angle=azimuth, RCS=9, Speed=10),
        "velodyne": create_records(x=1, y=1, z=1, intensity=1, ring=1),
        "fmcw": create_records(x=1, y=1, z=1, velocity=1, reflectivity=1),
    }
    for name, records in clouds.items():
        one_camera.add_cloud(f"/{name}/points", 0, name, records)
    returns = [{"range": 5, "azimuth": azimuth, "doppler_velocity": 10, "amplitude": 9}]
    tracks = [{"position": {"x": 4, "y": 3}, "velocity": {"x": 8, "y": 6}}]
    one_camera.add("/near/scan", "radar_msgs/RadarScan", 0, "near", returns=returns)
    one_camera.add("/near/tracks", "radar_msgs/RadarTracks", 0, "near", tracks=tracks)
    one_camera.add("/far/tracks", "radar_msgs/RadarTracks", 0, "far", tracks=tracks)
    for name in (*clouds, "near", "far"):
        one_camera.add_transform("/tf_static", 0, "base_link", name, RADAR_POSE)
    path = one_camera.write(tmp_path / "drive", "SQLITE3")
    with closing(sqlite3.connect(path / "drive.db3")) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
    radar = read_frames(path)[0]["radar"]
    assert list(radar) == ["cartesian", "far", "near", "polar"]
    for name, points in radar.items():
        np.testing.assert_allclose(points, [[4, 3, 0, 0 if name == "far" else 9, 8, 6]], atol=1e-5)


@pytest.mark.slow
def test_predict_equals_the_loop_over_read_bag_and_resumes(drive, weights_path, tmp_path):
    path = drive.write(tmp_path / "drive")
    command = ["predict", "bevcar", weights_path, path, "--out", tmp_path / "output", "data.sweeps=3"]
    invoke_cli(*command)
    predictor = load_predictor(weights_path, device="cpu", data={"sweeps": 3})
    frames = list(read_bag(path))
    assert len(frames) == 4
    for timestamp, arguments in frames:
        expected = np.load(tmp_path / f"output/probabilities/drive/{timestamp}.npy")
        np.testing.assert_allclose(predictor.predict(**arguments).probabilities, expected, atol=1e-4)
    assert "of which 4 were finished before" in invoke_cli(*command)
    assert not list((tmp_path / "output").rglob("calibration.yaml"))


def test_converted_rig_keeps_its_images_and_radar(rig_root, tmp_path):
    rows = [[frame, 3 * frame, 0, 0, 1, 0, 0, 0] for frame in FRAME_NUMBERS]
    np.savetxt(rig_root / "drive/poses.csv", rows, "%g", ",", header="frame,x,y,z,qw,qx,qy,qz")
    convert_rig(rig_root, tmp_path / "bags")
    actual, _ = prepare_scene(tmp_path / "bags")
    (expected,) = find_scenes(rig_root)
    assert len(actual.frames) == len(expected.frames)
    assert actual.files["nose"][actual.frames[0]].read_bytes() == expected.files["nose"]["8"].read_bytes()
    sweeps = [scene.load_radar_sweeps(2, 1)[0] for scene in (actual, expected)]
    radar_pose = expected.calibration.radars["side"].pose
    positions = [transform_points(sweep.points["side"][:, :3], sweep.world_from_ego @ radar_pose) for sweep in sweeps]
    np.testing.assert_allclose(*positions, atol=1e-4)


def test_memory_does_not_hold_the_images(one_camera, tmp_path):
    contents = encode_jpeg(0) + bytes(500_000)
    for index in range(80):
        one_camera.add_compressed_image("/eye/image/compressed", index / 10, "eye", contents)
    path = one_camera.write(tmp_path / "drive")
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_bag(path)) == 80
        prepare_scene(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 80 * len(contents) / 2


def test_bad_input_is_named(drive, tmp_path, monkeypatch):
    drive.add_compressed_image("/video/compressed", 0.1, "front", b"\0\0\0\1", "h264")
    path = drive.write(tmp_path / "drive") / "drive.mcap"
    truncated_path = tmp_path / "truncated.mcap"
    truncated_path.write_bytes(path.read_bytes()[:-100])
    for arguments, message in [
        ([truncated_path], "truncated.mcap: cannot be read as a bag"),
        ([path, "bag.cameras=/odom"], f"The topics that do are: {FRONT_TOPIC}"),
        ([path, "bag.cameras=/video/compressed"], "expected JPEG, PNG or WebP data, got other data of format 'h264'"),
        ([path, "bag.vehicle_frame=chassis"], "transforms have the frames: base_link, bumper"),
    ]:
        assert message in invoke_cli("prepare", "bevcar", arguments[0], tmp_path / "rig", *arguments[1:], status=2)
        assert not (tmp_path / "rig").exists()
    monkeypatch.setitem(sys.modules, "rosbags", None)
    with pytest.raises(UserError, match=r"segwright\[ros\]"):
        read_frames(path)
