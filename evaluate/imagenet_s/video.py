"""Predict a video or a multi-page image, one frame at a time."""

import os
from collections.abc import Callable
from contextlib import closing
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from segwright.common.errors import UserError
from segwright.common.output_directory import OutputDirectory, Staging
from segwright.common.progress import ProgressBar
from segwright.data.imagenet_s.config import VALUE_RANGE_SETTING
from segwright.data.io.video import read_frames, scan_frames
from segwright.evaluate.imagenet_s.predictor import ImagePredictor
from segwright.evaluate.imagenet_s.visualize import MaskVisualizer, compute_video_panel_size
from segwright.evaluate.video_writer import open_video_writer


def list_frame_masks(outputs: OutputDirectory, mask_directory: Path) -> list[Path]:
    """Return the consecutive masks in `mask_directory` that exist or are in the manifest."""
    paths = (_get_mask_path(mask_directory, index) for index in count())
    return list(takewhile(lambda path: outputs.get_entry(path) or os.path.lexists(path), paths))


def predict_video(
    predictor: ImagePredictor,
    path: Path,
    mask_directory: Path,
    overlay_path: Path,
    staging: Staging,
    encode_mask: Callable[[np.ndarray], Image.Image],
) -> str:
    """Write a mask for each frame of `path` and an overlay video, and return a line for the summary.

    Args:
        predictor: Its settings are those of `predict`.
        path: A file for which `is_frame_sequence` holds.
        mask_directory: The final directory of the masks.
        overlay_path: The final path of the MP4 file.
        staging: Where the files are written.
        encode_mask: Converts labels to the image that is saved.
    """
    info = scan_frames(path)
    frame_rate = predictor.config.frame_rate or info.frame_rate
    visualizer = MaskVisualizer(predictor.class_names, predictor.class_colors, apply_exif=True)
    panel_size = None
    with (
        closing(read_frames(path, predictor.config.data.value_range, VALUE_RANGE_SETTING)) as frames,
        open_video_writer(staging.get_path(overlay_path), frame_rate) as write_frame,
        ProgressBar(path.name, info.frame_count) as progress_bar,
    ):
        for index, frame in enumerate(frames):
            labels = predictor.predict(frame).labels
            encode_mask(labels).save(staging.get_path(_get_mask_path(mask_directory, index)))
            panel_size = panel_size or compute_video_panel_size(frame.size, info.pixel_aspect)
            caption = f"{path.name}, frame {index}"
            write_frame(np.asarray(visualizer.draw_video_frame(frame, labels, caption, panel_size, info.pixel_aspect)))
            progress_bar.advance()
        if progress_bar.completed != info.frame_count:
            raise UserError(f"{path}: changed while it was read. Run the command again once the file is complete.")
    return f"{overlay_path}: {info.frame_count:,} frames at {frame_rate:.4g} frames a second"


def _get_mask_path(mask_directory: Path, frame_index: int) -> Path:
    return mask_directory / f"{frame_index:06d}.png"
