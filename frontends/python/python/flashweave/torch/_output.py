"""Where a checkpoint is written: to the cluster, or to a staging folder."""

from typing import TypeAlias

from .._client import Client, shared
from .._file import File
from .._paths import Path, absolute, split
from .._staged.file import StagedFile
from .._staged.staging import Staging

Output: TypeAlias = File | StagedFile


def client_of(client: Client | Path | None, staging: Staging | None) -> Client:
    if staging is None:
        return shared(client)
    if not isinstance(staging, Staging):
        raise TypeError(f"staging= takes a flashweave.Staging, such as Staging({staging!r})")
    if client is not None:
        raise ValueError(
            "a staged save goes to its Staging's cluster; pass client= to that instead"
        )
    return staging.client


def create(path: Path, client: Client | Path | None, staging: Staging | None) -> Output:
    """A file that appears whole, or not at all."""
    fs = client_of(client, staging)
    if staging is not None:
        return staging.open(path)
    fs.makedirs(split(absolute(path))[0], exist_ok=True)
    return fs.open(path, "wb", atomic=True)
