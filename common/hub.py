"""Weights on the Hugging Face hub, named `hf://NAMESPACE/NAME[@REVISION][/FILE]`."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple
from urllib.parse import unquote

from pydantic import AfterValidator

from segwright.common.errors import UserError

HUB_WEIGHTS_FILE = "model.safetensors"
WEIGHTS_FILE_NAMES = ("best.safetensors", HUB_WEIGHTS_FILE)  # of a run directory, and of an exported one
_SCHEME = "hf:"
# The hub's own syntax: a revision has no slash unless it is percent-encoded or one of these references.
_URI_PATTERN = re.compile(
    r"hf://(?:models/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[^/]+|[^/]+))?(?:/(?P<file>.+))?"
)


class HubPath(Path):
    """An `hf://` path. `Path` merges the two slashes, and this class restores them in messages and stored settings."""

    def __str__(self) -> str:
        return re.sub(rf"^{_SCHEME}/", f"{_SCHEME}//", super().__str__())


class Download(NamedTuple):
    local_path: Path  # in the hub's cache
    source: HubPath  # names the commit and the file, so reading it again needs no request


def is_hub_path(path: Path) -> bool:
    """Return whether `path` was written as `hf://...`."""
    return path.parts[:1] == (_SCHEME,)


WeightsPath = Annotated[Path, AfterValidator(lambda path: HubPath(path) if is_hub_path(path) else path)]


def download_weights(path: Path) -> Download:
    """Return the file that an `hf://` path names. The hub's client provides the cache, its locks and the token.

    A repository, or a subdirectory in it, stands for its file among `WEIGHTS_FILE_NAMES`.
    """
    uri = str(HubPath(path))
    match = _URI_PATTERN.fullmatch(uri)
    if match is None or ".." in path.parts or path.parts[1] in ("datasets", "spaces", "buckets"):
        raise UserError(f"{uri}: expected a model repository, as hf://NAMESPACE/NAME[@REVISION][/FILE].")
    repository = match["repository"]
    revision = unquote(match["revision"]) if match["revision"] else None
    file = PurePosixPath(match["file"] or "")
    file_names = [str(file)] if file.suffix else [str(file / name) for name in reversed(WEIGHTS_FILE_NAMES)]
    try:
        file_name, local_path = _download_first(repository, revision, file_names)
    except Exception as error:  # the client also raises the exception types of its HTTP library
        raise UserError(f"{uri}: {_describe_failure(error, revision, file_names)}") from None
    commit = local_path.parents[file_name.count("/")].name  # the cache has snapshots/COMMIT/FILE
    return Download(local_path, HubPath(f"hf://{repository}@{commit}/{file_name}"))


def _download_first(repository: str, revision: str | None, file_names: list[str]) -> tuple[str, Path]:
    """Return the first of `file_names` that the repository or the cache has, and its local path."""
    from huggingface_hub import errors, hf_hub_download  # local weights do not need this import

    failures: list[Exception] = []
    for file_name in file_names:
        is_unreachable = any(isinstance(failure, errors.LocalEntryNotFoundError) for failure in failures)
        try:
            local_path = hf_hub_download(repository, file_name, revision=revision, local_files_only=is_unreachable)
        except errors.EntryNotFoundError as error:
            failures.append(error)
        else:
            return file_name, Path(local_path)
    raise failures[0]


def _describe_failure(error: Exception, revision: str | None, file_names: list[str]) -> str:
    from huggingface_hub import errors, is_offline_mode

    login = "run `hf auth login` or set HF_TOKEN"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.GatedRepoError):
        return f"the repository is gated. Request access on its page, and then {login}."
    if isinstance(cause, errors.RepositoryNotFoundError):
        return f"the repository does not exist or is private. Check its name; for a private one, {login}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the repository has no revision {revision}. Name a branch, a tag or a commit."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"the repository has no {' or '.join(file_names)}. Name its weights file, as hf://NAMESPACE/NAME/FILE."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
        return (
            f"the hub refused the token (status {cause.response.status_code}). With a token that may read it, {login}."
        )
    if isinstance(cause, errors.HFValidationError):
        return f"is not a valid repository name: {cause}"
    if is_offline_mode():
        return "is not in the cache, and HF_HUB_OFFLINE is set. Load it once without that variable."
    reason = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    return f"cannot be downloaded: {reason}. Check the connection, the cache directory and the HF_* variables."
