"""3D boxes of vision_msgs."""

from typing import Any

import numpy as np

from segwright.data.bevcar.poses import pose_to_matrix
from segwright.data.bevcar.ros.transforms import get_pose_values

DETECTION_ARRAY = "vision_msgs/msg/Detection3DArray"
UNKNOWN_CATEGORY = "unknown"


def decode_box_rows(message: Any, ego_from_source: np.ndarray) -> list[list[object]]:
    """Return a row of `BOX_COLUMNS` for each detection, given the transform (4, 4) from the message's frame."""
    rows: list[list[object]] = []
    for detection in message.detections:
        box = detection.bbox
        values = np.array(get_pose_values(box.center.position, box.center.orientation))
        if not values[3:].any():  # ROS 1's default quaternion
            values[3] = 1
        pose = ego_from_source @ pose_to_matrix(values)
        # The extents follow the box's own axes, which in a camera's frame need not have z up.
        height_axis = int(np.abs(pose[2, :3]).argmax())
        axes = [*(axis for axis in range(3) if axis != height_axis), height_axis]
        size = np.array([box.size.x, box.size.y, box.size.z])[axes]
        yaw = np.arctan2(pose[1, axes[0]], pose[0, axes[0]])
        rows.append([_get_category(detection), *np.round([*pose[:3, 3], *size, yaw], 6).tolist()])
    return rows


def _get_category(detection: Any) -> str:
    """Return the class with the highest score. ROS 1 and Foxy store `id` in the result itself."""
    results = [vars(vars(result).get("hypothesis", result)) for result in detection.results]
    best: dict[str, Any] = max(results, key=lambda result: result["score"], default={})
    category = str(best.get("class_id", best.get("id", ""))).strip() or UNKNOWN_CATEGORY
    return f"_{category}" if category[0] in "=+-@" else category  # a spreadsheet would evaluate it
