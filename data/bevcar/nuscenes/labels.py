"""Rasterization of map labels. Rounding and outlines match upstream, since the scores depend on them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely

from segwright.common.errors import wrap_read_errors
from segwright.common.geometry import Grid

LINE_LAYERS = ("road_divider", "lane_divider")


class VectorMap:
    """The geometries of selected layers of one map expansion file, in file order."""

    def __init__(self, path: Path, layers: Sequence[str]) -> None:
        self.layers = layers
        with wrap_read_errors(path, "a nuScenes map expansion", KeyError, TypeError, shapely.errors.ShapelyError):
            tables = json.loads(path.read_bytes())
            nodes = {node["token"]: (node["x"], node["y"]) for node in tables["node"]}
            outlines = {row["token"]: row for row in (*tables["polygon"], *tables["line"])}
            geometries = []
            geometry_counts = []
            for layer in layers:
                layer_geometries = _build_layer_geometries(layer, tables[layer], outlines, nodes)
                geometries.extend(layer_geometries)
                geometry_counts.append(len(layer_geometries))
        self.layer_indices = np.repeat(np.arange(len(layers)), geometry_counts)
        self.tree = shapely.STRtree(geometries)

    def rasterize_layers(self, world_from_ref: np.ndarray, grid: Grid) -> np.ndarray:
        """Return boolean masks (layer_count, Z, X). The patch follows the camera's x axis and ignores its tilt."""
        center = world_from_ref[:2, 3]
        angle = math.atan2(world_from_ref[1, 0], world_from_ref[0, 0])
        axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        query_radius = grid.reach * 1.5  # encloses the patch at any angle
        candidates = np.sort(self.tree.query(shapely.box(*(center - query_radius), *(center + query_radius))))
        pixel_geometries = shapely.transform(
            self.tree.geometries[candidates], lambda xy: (xy - center) @ axes.T * grid.cells_per_meter + grid.cells / 2
        )
        clipped = shapely.intersection(pixel_geometries, shapely.box(0, 0, grid.cells, grid.cells))
        masks = np.zeros((len(self.layers), grid.cells, grid.cells), np.uint8)
        is_visible = ~shapely.is_empty(clipped)
        for geometry, layer_index in zip(clipped[is_visible], self.layer_indices[candidates[is_visible]], strict=True):
            if self.layers[layer_index] in LINE_LAYERS:
                _draw_lines(masks[layer_index], geometry)
            else:
                _fill_polygons(masks[layer_index], geometry)
        return masks > 0


def _build_layer_geometries(
    layer: str, records: list[Any], outlines: dict[str, Any], nodes: dict[str, Any]
) -> list[Any]:
    def get_points(tokens: list[str]) -> list[Any]:
        return [nodes[token] for token in tokens]

    if layer in LINE_LAYERS:
        lines = (get_points(outlines[record["line_token"]]["node_tokens"]) for record in records)
        return [shapely.LineString(line) for line in lines if len(line) > 1]
    geometries = []
    for record in records:
        for token in record.get("polygon_tokens") or [record["polygon_token"]]:
            if token is None:  # as in a drivable area of the Queenstown map
                continue
            outline = outlines[token]
            holes = [get_points(hole["node_tokens"]) for hole in outline["holes"] if hole["node_tokens"]]
            polygon = shapely.Polygon(get_points(outline["exterior_node_tokens"]), holes)
            if polygon.is_valid:
                geometries.append(polygon)
            elif layer == "drivable_area":
                geometries.append(shapely.make_valid(polygon))
    return geometries


def _fill_polygons(mask: np.ndarray, geometry: Any) -> None:
    exteriors = []
    holes = []
    for component in getattr(geometry, "geoms", [geometry]):
        if component.geom_type == "Polygon":
            exteriors.append(component.exterior)
            holes.extend(component.interiors)
    for value, rings in [(1, exteriors), (0, holes)]:
        if rings:
            cv2.fillPoly(mask, [shapely.get_coordinates(ring).round().astype(np.int32) for ring in rings], value)


def _draw_lines(mask: np.ndarray, geometry: Any) -> None:
    lines = [shapely.get_coordinates(line).astype(np.int32) for line in getattr(geometry, "geoms", [geometry])]
    cv2.polylines(mask, lines, isClosed=False, color=1, thickness=2)
