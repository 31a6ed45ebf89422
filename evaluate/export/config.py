"""The settings of `segwright export WEIGHTS DIRECTORY/`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from segwright.common.config import Config


class CardConfig(Config):
    """The `card.*` settings."""

    repository: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*/[A-Za-z0-9_][A-Za-z0-9_.-]*$")] | None = (
        None
    )
    """NAMESPACE/NAME on the hub, for the card's title and example. Default: the example loads the current directory."""
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.+-]*$")] | None = None
    """One of the hub's license identifiers, such as `apache-2.0` or `cc-by-nc-4.0`."""
    scores: Path | None = None
    """The file of `evaluate --json` or the directory of `evaluate --out`. Default: the run's validation scores."""


class RepositoryConfig(Config):
    card: CardConfig = CardConfig()
