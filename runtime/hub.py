"""Turning a folder or a Hugging Face repo id into a local folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SourceError
from semiopen.formats.files import StrPath, user_path

HUB_OPTIONS = ("revision", "token", "endpoint", "cache_dir", "local_files_only", "force_download")


def local_folder(
    source: StrPath, options: Mapping[str, Any], patterns: list[str] | None = None
) -> Path:
    """`source` itself if it is a folder; else a snapshot of the repo's files that match."""
    path = user_path(source)
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise SourceError(f"{source} is a file.", "Give the folder that holds the model.")

    from huggingface_hub import errors, snapshot_download

    given = {name: value for name, value in options.items() if value is not None}
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns, **given))
    except errors.HFValidationError:
        raise SourceError(f"There is no folder {source}.") from None
    except errors.GatedRepoError:
        raise SourceError(
            f"{source} is gated.", "Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise SourceError(f"{source} has no revision {given.get('revision')!r}.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None)
        answer = "cannot be reached" if response is None else f"answered {response.status_code}"
        raise SourceError(
            f"There is no folder {source}, and the hub {answer} for a repo of that name.",
            "Check the name; a private repo needs `hf auth login`.",
        ) from None
