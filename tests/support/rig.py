"""A small BEVCar rig directory in which the cameras, the radar and a label all show one known point."""

import cv2
import numpy as np
import yaml
from PIL import Image
from scipy.spatial.transform import Rotation

from segwright.data.bevcar.poses import transform_points

TARGET_POINT = np.array([6.0, 2.0, 0.0])  # on the ground, in the ego frame
FRAME_NUMBERS = range(8, 13)


def write_test_rig(root):
    """Write the scene "drive": three cameras of different sizes, and a radar that faces left."""
    cameras = {
        "nose": create_camera(0, (640, 400), 400) | {"distortion": [-0.3, 0.05, 0, 0]},
        "left eye": create_camera(40, (300, 420), 200),
        "7": create_camera(180, (200, 100), 90),
    }
    radar_pose = {"translation": [1, 0, 0], "rotation": [0.5**0.5, 0, 0, 0.5**0.5]}
    mask = np.zeros((80, 80), np.uint8)
    mask[26:30, 34:38] = 255  # forward is up, at 2 pixels per meter
    ignore_mask = np.zeros_like(mask)
    ignore_mask[:8] = 1
    images = {"labels/cone": mask, "labels/ignore": ignore_mask, "labels/vehicle": mask.T}
    images |= {name: render_target_point(camera) for name, camera in cameras.items()}
    for subdirectory in (*images, "side"):
        (root / "drive" / subdirectory).mkdir(parents=True)
    for frame in FRAME_NUMBERS:
        images["7"][0, 0] = frame  # identical frames could not be split
        for subdirectory, pixels in images.items():
            Image.fromarray(pixels).save(root / "drive" / subdirectory / f"{frame}.png")
        (root / f"drive/side/{frame}.csv").write_text("x,y,z,rcs,vx,vy\n2,-5,0,7.5,1,0\n")
    calibration = {"cameras": cameras, "radars": {"side": {"pose": radar_pose}}, "label_reach": 20}
    (root / "calibration.yaml").write_text(yaml.safe_dump(calibration, sort_keys=False))


def create_camera(yaw_degrees, size, focal_length):
    """Return the calibration of a camera that is 2 m high and pitched 20° down."""
    pose = np.eye(4)
    rotation = Rotation.from_euler("ZY", [yaw_degrees, 20], degrees=True).as_matrix()
    pose[:3, :3] = rotation @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]
    pose[:3, 3] = (0.5, 0, 2)
    intrinsics = [focal_length, focal_length, size[0] / 2, size[1] / 2]
    return {"pose": pose.tolist(), "intrinsics": intrinsics, "size": list(size)}


def render_target_point(camera):
    """Return a black image with a white disk at `TARGET_POINT`, if that is in front of the camera."""
    image = np.zeros(camera["size"][::-1], np.uint8)
    camera_point = transform_points(TARGET_POINT[None], np.linalg.inv(camera["pose"]))
    if camera_point[0, 2] > 0:
        fx, fy, cx, cy = camera["intrinsics"]
        intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        distortion = np.array(camera.get("distortion", [0.0] * 4))
        pixel = cv2.projectPoints(camera_point, np.zeros(3), np.zeros(3), intrinsics, distortion)[0].ravel()
        cv2.circle(image, np.round(16 * pixel).astype(int).tolist(), 16 * 12, 255, -1, shift=4)
    return image
