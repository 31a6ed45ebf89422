"""Load the published weights of LPIPS. Without them the score is omitted, never computed with other weights."""

from pathlib import Path

import torch
from accelerate import Accelerator

from segwright.common.checkpoint import Checkpoint, read_checkpoint_file
from segwright.common.distributed import reduce_any
from segwright.common.errors import UserError
from segwright.common.state_dict import load_state_dict_checked
from segwright.metrics.lpips import LPIPS
from segwright.models.meta_device import use_meta_device
from segwright.models.pretrained import download_file

# URL → prefix of the file's SHA-256
PUBLISHED_FILES = {
    "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth": "7be5be79",
    "https://raw.githubusercontent.com/richzhang/PerceptualSimilarity/master/lpips/weights/v0.1/alex.pth": "df73285e",
}


def load_lpips(paths: tuple[Path, ...], accelerator: Accelerator) -> tuple[LPIPS | None, str]:
    """Load LPIPS on every rank, from `paths`, or from the published files if `paths` is empty.

    Returns:
        The network and "", or None and the cause if the download failed on any rank.
    """
    failure = "another process could not fetch its weights"
    if not paths:
        try:
            paths = tuple(download_file(url, sha256) for url, sha256 in PUBLISHED_FILES.items())
        except Exception as error:  # network failures have no common base class
            failure = f"its published weights cannot be fetched ({error}). Name their files in eval.lpips_weights"
    if reduce_any(accelerator, not paths):
        return None, failure
    with use_meta_device():
        network = LPIPS()
    expected_keys = network.state_dict().keys()
    state_dict: dict[str, torch.Tensor] = {}
    for path in paths:
        contents = read_checkpoint_file(path)
        if isinstance(contents, Checkpoint):
            raise UserError(f"{path}: contains a model of {contents.metadata.task}; expected weights of LPIPS.")
        state_dict |= {key: tensor for key, tensor in contents.items() if key in expected_keys}
    load_state_dict_checked(network, state_dict, paths[-1])
    return network.to(accelerator.device), ""
