"""Reading a large LAS or LAZ file in chunks."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from segwright.data.minkowski import cloud as clouds
from segwright.data.minkowski.cloud import ChunkedCloud, PointCloud
from segwright.data.minkowski.config import DataConfig
from segwright.data.minkowski.layouts import find_label_file
from segwright.data.minkowski.readers import convert_table, find_color_channels, read_cloud, read_colors
from segwright.data.minkowski.readers.las import LAS_SUFFIXES, iterate_las_tables, read_las_point_count
from segwright.data.minkowski.readers.table import PointTable


def read_chunked_cloud(
    path: Path, config: DataConfig, *, with_labels: bool, with_colors: bool = True, field_names: Collection[str] = ()
) -> ChunkedCloud:
    """Return the points of `read_cloud` in chunks.

    A LAS or LAZ file of over `MAX_LOADED_POINTS` is read again for each iteration, unless its labels are in a separate
    file. Any other file is loaded.
    """
    can_stream = path.suffix.lower() in LAS_SUFFIXES and not (with_labels and find_label_file(path))
    point_count = read_las_point_count(path) if can_stream else 0
    if point_count <= clouds.MAX_LOADED_POINTS:
        cloud = read_cloud(path, config, with_labels=with_labels, with_colors=with_colors, field_names=field_names)
        return ChunkedCloud.from_cloud(cloud)
    sample_table, color_values = _scan_file(path, point_count, with_colors=with_colors)
    convert = partial(convert_table, path=path, with_labels=with_labels, with_colors=False, field_names=field_names)

    def convert_chunk(table: PointTable, config: DataConfig) -> PointCloud:
        cloud = convert(table, config=config)
        channels = find_color_channels(table.columns) if with_colors else None
        if channels is None:
            return cloud
        # The bit depth follows from the values, so each chunk is converted together with those of the whole file.
        colors = read_colors([np.concatenate([channel, color_values]) for channel in channels], path, config)
        return replace(cloud, colors=None if colors is None else colors[: len(cloud.points)])

    def iterate_chunks() -> Iterator[PointCloud]:
        unchecked_config = config.apply_overrides({"check_coordinates": False})  # the sample is checked
        return (convert_chunk(table, unchecked_config) for table in iterate_las_tables(path, clouds.CHUNK_SIZE))

    return ChunkedCloud(point_count, iterate_chunks, convert_chunk(sample_table, config), sample_table.columns)


def _scan_file(path: Path, point_count: int, *, with_colors: bool) -> tuple[PointTable, np.ndarray]:
    """Return a uniform sample of about `CHUNK_SIZE` points, and the distinct values of all color channels."""
    rng = np.random.default_rng(0)
    samples = []
    color_values = np.empty(0, np.uint8)
    for table in iterate_las_tables(path, clouds.CHUNK_SIZE):
        rows = np.flatnonzero(rng.random(len(table.columns["x"])) < clouds.CHUNK_SIZE / point_count)
        samples.append({name: np.asarray(values)[rows] for name, values in table.columns.items()})
        if with_colors and (channels := find_color_channels(table.columns)):
            color_values = np.unique(np.concatenate([color_values, *channels]))
    columns = {name: np.concatenate([sample[name] for sample in samples]) for name in table.columns}
    return table._replace(columns=columns), color_values
