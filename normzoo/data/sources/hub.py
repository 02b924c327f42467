"""Parquet files from the Hugging Face hub."""

import contextlib
from pathlib import Path

from ...config.schema import DataConfig
from ...errors import UserError
from ..images import Source
from .listing import is_litter
from .parquet import load_parquet
from .shards import files_by_split


def load_hub(root: Path, config: DataConfig) -> Source:
    """Loads `hf:owner/name`, or `hf:owner/name/folder` for one of a repository's configurations."""
    from huggingface_hub import snapshot_download

    parts = config.name.removeprefix("hf:").split("/")
    repository, folder = "/".join(parts[:2]), "/".join(parts[2:])
    # The hub keeps a parquet copy of data sets that are stored in another form.
    for revision in ("main", "refs/convert/parquet"):
        if config.download and (names := _list_parquet_files(repository, revision, folder)):
            files_by_split(names, config.name)  # refuses before gigabytes are fetched
        try:
            snapshot = snapshot_download(
                repository,
                repo_type="dataset",
                revision=revision,
                allow_patterns=f"{folder}/*.parquet" if folder else "*.parquet",
                local_files_only=not config.download,
            )
        except Exception as error:  # the HTTP client's errors share no base class
            raise UserError(
                f"Could not get {repository} from the Hugging Face hub: {str(error).splitlines()[0]}\n"
                "Put its .parquet files in a folder, and set data.name=parquet and data.root to that folder."
            ) from None
        if any((Path(snapshot) / folder).rglob("*.parquet")):
            break
    return load_parquet(Path(snapshot) / folder, config)


def _list_parquet_files(repository: str, revision: str, folder: str) -> list[str]:
    """Returns their paths from `folder`, or none if the hub cannot be asked."""
    from huggingface_hub import list_repo_files

    files = []
    with contextlib.suppress(Exception):  # the download then uses the cache, or says what is wrong
        files = [Path(name) for name in list_repo_files(repository, repo_type="dataset", revision=revision)]
    inside = [path.relative_to(folder) for path in files if path.suffix == ".parquet" and path.is_relative_to(folder)]
    return [path.as_posix() for path in inside if not any(map(is_litter, path.parts))]
