"""Ray casting of a synthetic street, for a camera with any lens."""

from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import Image

from segwright.data.bevcar.synthetic.street import SCENE_HALF_EXTENT, Box, Street

TEXELS_PER_METER = 5
SKY_COLOR = (150, 190, 235)
GRASS_COLOR = (70, 120, 60)
LAYER_COLORS = {
    "carpark_area": (120, 90, 130),
    "walkway": (190, 160, 130),
    "drivable_area": (75, 75, 80),
    "ped_crossing": (225, 225, 225),
    "stop_line": (200, 70, 60),
    "road_divider": (240, 200, 40),
    "lane_divider": (140, 200, 255),
}
SIDE_BRIGHTNESS = 0.6  # of a box's vertical faces, relative to its top
# Gain and offset of the pixel values. They are small, since the demo's batch norm sees one sample at a time.
WEATHER_EFFECTS = {"Day": (1.0, 0), "Rain": (0.9, 12), "Night": (0.85, 0)}


def render_ground_texture(street: Street) -> np.ndarray:
    """Return a top-down RGB image of the street's map layers."""
    size = 2 * SCENE_HALF_EXTENT * TEXELS_PER_METER
    texture = np.full((size, size, 3), GRASS_COLOR, np.uint8)
    for name, color in LAYER_COLORS.items():
        for geometry in street.layers[name]:
            texels = (shapely.get_coordinates(geometry) + SCENE_HALF_EXTENT) * TEXELS_PER_METER
            outline = texels.round().astype(np.int32)
            if geometry.geom_type == "LineString":
                cv2.polylines(texture, [outline], isClosed=False, color=color, thickness=3)
            else:
                cv2.fillPoly(texture, [outline], color)
    return texture


class Camera:
    """A camera on a level ego vehicle.

    Args:
        rays: The unit ray (H, W, 3) of each pixel in the camera's frame. Pixels with NaN are black.
        ego_from_cam: Its pose (4, 4).
    """

    def __init__(self, rays: np.ndarray, ego_from_cam: np.ndarray) -> None:
        self.image_size = rays.shape[:2]
        self.position = ego_from_cam[:3, 3]
        self.optical_axis = ego_from_cam[:3, 2]
        self.max_angle = np.arccos(np.nanmin(rays[..., 2]))
        self.directions = (ego_from_cam[:3, :3] @ rays.reshape(-1, 3).T).astype(np.float32)  # (3, H * W), ego frame
        is_ground = self.directions[2] < 0
        distances = self.position[2] / np.where(is_ground, -self.directions[2], np.inf)
        ground_points = self.position[:2, None] + np.nan_to_num(self.directions[:2]) * distances
        self.ground_points = ground_points.T.reshape(*self.image_size, 2).astype(np.float32, order="C")
        self.background_mask = (~is_ground).reshape(self.image_size).astype(np.uint8)
        self.background = np.where(np.isnan(rays), 0, SKY_COLOR).astype(np.uint8)

    def render_image(
        self, street: Street, texture: np.ndarray, street_from_ego: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an RGB image, and pixel counts (2, vehicle_count): with occlusion and without it."""
        image = self._render_ground(texture, street_from_ego)
        pixels = image.reshape(-1, 3)
        boxes = [*street.vehicles, *street.barriers]
        depths = np.full(len(pixels), np.inf, np.float32)
        instance_ids = np.zeros(len(pixels), np.uint8)
        unoccluded_counts = np.zeros(len(boxes))
        for index, candidates in self._find_candidate_pixels(boxes, street_from_ego).items():
            box = boxes[index]
            distances, is_top = self._intersect_box(box, street_from_ego, candidates)
            unoccluded_counts[index] = np.isfinite(distances).sum()
            is_nearest = distances < depths[candidates]
            pixel_indices = candidates[is_nearest]
            depths[pixel_indices] = distances[is_nearest]
            instance_ids[pixel_indices] = index + 1
            pixels[pixel_indices] = (SIDE_BRIGHTNESS * box.color).astype(np.uint8)
            pixels[candidates[is_nearest & is_top]] = box.color.astype(np.uint8)
        visible_counts = np.bincount(instance_ids, minlength=len(boxes) + 1)[1:]
        return image, np.stack([visible_counts, unoccluded_counts])[:, : len(street.vehicles)]

    def _render_ground(self, texture: np.ndarray, street_from_ego: np.ndarray) -> np.ndarray:
        texture_from_ego = street_from_ego[:2, [0, 1, 3]] + [0, 0, SCENE_HALF_EXTENT]
        texels = cv2.transform(self.ground_points, texture_from_ego * TEXELS_PER_METER)
        columns, rows = cv2.split(texels)
        image = cv2.remap(texture, columns, rows, cv2.INTER_LINEAR, borderValue=GRASS_COLOR)
        return cv2.copyTo(self.background, self.background_mask, image)

    def _find_candidate_pixels(self, boxes: list[Box], street_from_ego: np.ndarray) -> dict[int, np.ndarray]:
        """Return, by the index of each box in view, the flat indices of the pixels that hit its bounding sphere."""
        centers = np.reshape([(*box.position, box.size[2] / 2) for box in boxes], (-1, 3))
        radii = np.linalg.norm(np.reshape([box.size for box in boxes], (-1, 3)), axis=1) / 2
        offsets = (centers - street_from_ego[:3, 3]) @ street_from_ego[:3, :3] - self.position
        distances = np.linalg.norm(offsets, axis=1)
        bearings = (offsets / distances[:, None]).astype(np.float32)
        angular_radii = np.where(radii < distances, np.arcsin(np.minimum(radii / distances, 1)), np.pi)
        in_view = np.arccos((bearings @ self.optical_axis).clip(-1, 1)) < self.max_angle + angular_radii
        min_cosines = np.cos(angular_radii, dtype=np.float32)
        return {
            index: np.flatnonzero(bearings[index] @ self.directions >= min_cosines[index])
            for index in np.flatnonzero(in_view).tolist()
        }

    def _intersect_box(
        self, box: Box, street_from_ego: np.ndarray, pixel_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's distance to `box` (infinite for a miss), and whether its ray enters at the top face."""
        cos = np.cos(box.heading)
        sin = np.sin(box.heading)
        rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])  # from the street to the box
        position = street_from_ego[:3, :3] @ self.position + street_from_ego[:3, 3]
        origin = rotation @ (position - (*box.position, box.size[2] / 2))
        directions = (rotation @ street_from_ego[:3, :3]).astype(np.float32) @ self.directions.take(pixel_indices, 1)
        face_offsets = (np.outer([-0.5, 0.5], box.size) - origin).astype(np.float32)
        with np.errstate(divide="ignore", invalid="ignore"):  # a ray may be parallel to a face
            face_distances = face_offsets[..., None] / directions  # (2, 3, N)
        entry_distances = face_distances.min(0)
        distances = entry_distances.max(0)
        is_hit = (distances > 0) & (distances < face_distances.max(0).min(0))
        return np.where(is_hit, distances, np.inf), entry_distances[2] == distances


def compute_visibility_levels(pixel_counts: np.ndarray) -> np.ndarray:
    """Return nuScenes' level, from 1 (under 40 % visible) to 4, for the sum of all cameras' pixel counts."""
    visible_fractions: np.ndarray = pixel_counts[0] / np.maximum(pixel_counts[1], 1)
    return np.asarray(np.digitize(visible_fractions, [0.4, 0.6, 0.8]) + 1)


def write_image(path: Path, image: np.ndarray, weather: str) -> None:
    """Write an RGB image as JPEG, under one of `WEATHER_EFFECTS`."""
    gain, offset = WEATHER_EFFECTS[weather]
    Image.fromarray(cv2.convertScaleAbs(image, alpha=gain, beta=offset)).save(path, quality=90)
