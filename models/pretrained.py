"""Locate, download and read a pretrained image backbone, and convert its keys to timm's names."""

import hashlib
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import torch
from torch import Tensor

from segwright.common.checkpoint import Checkpoint, read_checkpoint_file
from segwright.common.errors import UserError
from segwright.common.hub import download_weights, is_hub_path
from segwright.common.io import atomic_write, get_cache_directory

DOWNLOAD_TIMEOUT_SECONDS = 20
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".bin", ".tar", ".safetensors")
_TIMM_KEY_RULES = {
    r"^(module\.|backbone\.)+": "",
    # DINOv2 in Transformers
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    # Meta's ConvNeXt
    r"^stages\.(\d+)\.(\d+)": r"stages.\1.blocks.\2",
    r"^downsample_layers\.0": "stem",
    r"^downsample_layers\.(\d+)": r"stages.\1.downsample",
    r"\.dwconv\.": ".conv_dw.",
    r"\.pwconv": ".mlp.fc",
}


def read_backbone(source: str) -> tuple[Path, dict[str, Tensor]]:
    """Return the local path of a backbone's weights, and its state dict with timm's keys.

    Args:
        source: A file, a directory with model.safetensors, a URL, or a repository on the Hugging Face hub. A name
            without a namespace is one of timm's.
    """
    path = _resolve_source(source)
    contents = read_checkpoint_file(path)
    if isinstance(contents, Checkpoint):
        raise UserError(f"{path}: holds a whole model, not a backbone. Give it as train.init instead.")
    nested_dicts = (contents[key] for key in ("model", "state_dict") if isinstance(contents.get(key), Mapping))
    entries = next(nested_dicts, contents)
    state_dict = {str(key): value for key, value in entries.items() if isinstance(value, Tensor)}
    return path, _fuse_attention_projections(rename_keys(state_dict, _TIMM_KEY_RULES))


def rename_keys(state_dict: Mapping[str, Tensor], rules: Mapping[str, str]) -> dict[str, Tensor]:
    """Return `state_dict` with renamed keys. `rules` maps regular expressions to replacements, and applies in order."""
    for pattern, replacement in rules.items():
        state_dict = {re.sub(pattern, replacement, key): tensor for key, tensor in state_dict.items()}
    return dict(state_dict)


def get_batch_counters(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `num_batches_tracked` entries of `state_dict`, which torchvision's oldest checkpoints lack."""
    return {key: tensor for key, tensor in state_dict.items() if key.endswith("num_batches_tracked")}


@contextmanager
def wrap_download_errors(source: str, setting: str = "model.pretrained") -> Iterator[None]:
    """Convert any exception of the block, which downloads `source`, into a `UserError` that names `setting`."""
    try:
        yield
    except Exception as error:  # the hub's client also raises the exception types of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{setting}: {source} is not a local file, and cannot be fetched ({cause}). "
            f"Download it on another machine, and set {setting} to that file."
        ) from None


def download_file(url: str, sha256: str | None = None) -> Path:
    """Return the cached copy of `url`, and download it first if there is none. HF_HUB_OFFLINE forbids the download.

    Args:
        url: The file to download.
        sha256: If given, a prefix of the file's SHA-256 in hexadecimal, which the download must match.
    """
    path = get_cache_directory() / "backbones" / hashlib.sha256(url.encode()).hexdigest()[:16] / Path(url).name
    if path.exists():
        return path
    if huggingface_hub.is_offline_mode():
        raise ConnectionError("HF_HUB_OFFLINE is set")
    with atomic_write(path) as temporary_path:
        previous_timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # PyTorch's download has no timeout parameter
        try:
            torch.hub.download_url_to_file(url, str(temporary_path), sha256)
        except OSError as error:  # `atomic_write` would report it as a write error
            raise RuntimeError(error) from None
        finally:
            socket.setdefaulttimeout(previous_timeout)
    return path


def _resolve_source(source: str) -> Path:
    if source.startswith(("https://", "http://")):
        with wrap_download_errors(source):
            return download_file(source)
    path = Path(source).expanduser()
    if is_hub_path(path):
        return download_weights(path).source
    if path.is_dir():
        return path / "model.safetensors"
    if path.exists() or path.suffix in _CHECKPOINT_SUFFIXES:
        return path
    repository = source if "/" in source else f"timm/{source}"
    with wrap_download_errors(source):
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))


def _fuse_attention_projections(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` with each separate query, key and value projection concatenated into timm's `qkv`."""
    fused = dict(state_dict)
    for query_name in state_dict:
        if ".query." not in query_name:
            continue
        names = [query_name.replace("query", projection) for projection in ("query", "key", "value")]
        if all(name in fused for name in names):
            fused[query_name.replace("query", "qkv")] = torch.cat([fused.pop(name) for name in names])
    return fused
