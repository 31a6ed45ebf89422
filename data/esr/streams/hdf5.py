"""Read HDF5 events in the layouts of upstream ESR, event_utils, DSEC, v2e and MVSEC, and write that of event_utils."""

import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from segwright.common.errors import UserError, format_list
from segwright.data.esr.streams.arrays import get_column_length, parse_sensor_size
from segwright.data.esr.streams.columns import TIME_UNITS, find_column_indices
from segwright.data.esr.streams.events import (
    CHUNK_SIZE,
    Block,
    Events,
    EventSource,
    Size,
    StreamConfig,
    import_optional,
)
from segwright.data.esr.streams.hdf5_tables import check_stored_values, is_event_table, open_table

_ATTRIBUTE_NAMES = ("sensor_resolution", "height", "width", "time_unit")
_COLUMN_DTYPES = {"xs": np.int16, "ys": np.int16, "ts": np.float64, "ps": np.bool_}


def open_hdf5(path: Path, config: StreamConfig) -> EventSource:
    """Open an HDF5 file. `config.level` or `config.dataset` selects the events of a file that has several streams."""
    with h5py.File(path, locking=False) as file:
        if "CD/events" in file:
            raise UserError(f"{path}: Prophesee's HDF5 layout (ECF) is not supported. Use its RAW or DAT file instead.")
        node, factor, notes = _select_level(file, path, config.level) or _select_stream(file, path, config.dataset)
        datasets = [node[name] for name in _find_column_names(node)] if isinstance(node, h5py.Group) else [node]
        for dataset in datasets:
            check_stored_values(dataset)
        if not all(map(_are_filters_available, datasets)):
            import_optional("hdf5plugin", f"{path}: its compression")
        source = open_table(path, node, config) if isinstance(node, h5py.Dataset) else _open_columns(path, node)
        attributes = {
            name: owner.attrs[name] for owner in (node, file) for name in _ATTRIBUTE_NAMES if name in owner.attrs
        }
        is_dsec = "ms_to_idx" in file or "t_offset" in file
        time_offset = _read_time_offset(file["t_offset"]) if "t_offset" in file else 0
    time_unit = str(attributes.get("time_unit", "us" if is_dsec else ""))
    size = parse_sensor_size(attributes) or source.size
    return source._replace(
        size=(round(size[0] / factor), round(size[1] / factor)) if size else None,
        time_unit=time_unit if time_unit in TIME_UNITS else source.time_unit,
        time_offset=time_offset,
        notes=[*notes, *source.notes],
    )


def _read_time_offset(node: h5py.HLObject) -> int:
    """Return DSEC's offset in microseconds. Its limit keeps the sum with any valid time within int64."""
    is_number = isinstance(node, h5py.Dataset) and node.size == 1 and node.dtype.kind in "iuf"
    if not (is_number and abs(offset := node[()].item()) < 2**62):
        raise ValueError("its t_offset is not one number of microseconds")
    return int(offset)


def _open_columns(path: Path, group: h5py.Group) -> EventSource:
    """Open a group that has one dataset for each of x, y, t and p."""
    names = _find_column_names(group)
    if not names:
        raise ValueError(f"its group {group.name} has no datasets x, y, t and p")
    event_count = get_column_length({name: group[name] for name in names})
    group_name = group.name

    def read_blocks() -> Iterator[Block]:
        with h5py.File(path, locking=False) as file:
            columns = [file[group_name][name] for name in names]
            for start in range(0, event_count, CHUNK_SIZE):
                yield [column[start : start + CHUNK_SIZE].ravel() for column in columns]

    return EventSource(read_blocks, column_names=names)


def _find_column_names(group: h5py.Group) -> list[str]:
    """Return the names of the datasets x, y, t and p in `group`, or []."""
    keys = list(group)
    return [keys[index] for index in find_column_indices(keys) or ()]


def _has_events(node: h5py.HLObject | None) -> bool:
    if isinstance(node, h5py.Group):
        return bool(_find_column_names(node))
    return isinstance(node, h5py.Dataset) and is_event_table(node)


def _select_stream(file: h5py.File, path: Path, requested: str | None) -> tuple[h5py.HLObject, int, list[str]]:
    """Return the group or the dataset with the events, the downsampling factor 1, and notes for the user."""
    if requested and requested in file:
        return file[requested], 1, []
    for name in ("events", "/"):
        if _has_events(file.get(name)):
            return file[name], 1, []
    all_names: list[str] = []
    file.visit(all_names.append)
    names = [name for name in all_names if _has_events(file.get(name))]
    if len(all_names) == 1 and isinstance(file[all_names[0]], h5py.Dataset) and file[all_names[0]].ndim == 2:
        names = all_names
    if not names:
        raise UserError(
            f"{path}: unsupported HDF5 layout (it contains {format_list(list(file)) or 'nothing'}). Expected a group"
            " with x, y, t and p, or a table named `events`. For another table, set stream.dataset to its path."
        )
    if len(names) == 1:
        return file[names[0]], 1, []
    if not requested and names[1:] == [names[0].replace("left", "right")]:
        return file[names[0]], 1, [f"its left camera is read. For the other, set stream.dataset={names[1]}."]
    raise UserError(f"{path}: has several event streams. Set stream.dataset to one of {format_list(names)}.")


def write_hdf5(path: Path, size: Size, chunks: Iterator[Events]) -> None:
    """Write `chunks` in the layout of event_utils, with an additional attribute `time_unit`."""
    with h5py.File(path, "w") as file:
        options = {"maxshape": (None,), "chunks": (CHUNK_SIZE,), "compression": 1, "shuffle": True}
        columns = [
            file.create_dataset(f"events/{name}", (0,), dtype, **options) for name, dtype in _COLUMN_DTYPES.items()
        ]
        event_count = 0
        positive_count = 0
        for events in chunks:
            for column, values in zip(columns, events._replace(t=events.t / 1e6), strict=True):
                column.resize((event_count + len(values),))
                column[event_count:] = values
            event_count += len(events.t)
            positive_count += int(events.p.sum())
        start_time = columns[2][0] if event_count else 0.0
        end_time = columns[2][-1] if event_count else 0.0
        file.attrs.update(
            sensor_resolution=size,
            time_unit="s",
            t0=start_time,
            tk=end_time,
            duration=end_time - start_time,
            num_events=event_count,
            num_pos=positive_count,
            num_neg=event_count - positive_count,
            num_imgs=0,
            num_flow=0,
        )


def find_level_factors(file: h5py.File) -> dict[str, int]:
    """Return the downsampling factor of each non-empty level in the upstream layout, by level name."""
    factors = {}
    for key in file:
        match = re.fullmatch(r"(ori|down([1-9]\d*)(?:_real)?)_events", key)
        if match and len(file[key]["ts"]):
            factors[match[1]] = int(match[2] or 1)
    return factors


def _select_level(file: h5py.File, path: Path, requested: str | None) -> tuple[h5py.Group, int, list[str]] | None:
    """Return a level's group, its downsampling factor and notes for the user, or None if `file` has no levels."""
    factors = find_level_factors(file)
    if not factors:
        return None
    levels = sorted(factors, key=factors.__getitem__)
    if requested and requested not in levels:
        raise UserError(f"{path}: has no events for stream.level={requested}, only for {format_list(levels)}.")
    level = requested or levels[0]
    notes = []
    if len(levels) > 1 and not requested:
        notes.append(f"its level {level} is read. For another ({format_list(levels[1:])}), set stream.level.")
    return file[f"{level}_events"], factors[level], notes


def _are_filters_available(column: h5py.Dataset) -> bool:
    properties = column.id.get_create_plist()
    return all(h5py.h5z.filter_avail(properties.get_filter(index)[0]) for index in range(properties.get_nfilters()))
