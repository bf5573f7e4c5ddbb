"""Files from the Hugging Face hub."""

from pathlib import Path


def download(name: str, revision: str | None, files: list[str]) -> Path:
    """The folder of a repository's commit, with those of `files` that it has."""
    # Imported here because it is slow, and a folder does not need it.
    from huggingface_hub import errors, snapshot_download

    try:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            if not _is_absent(error):
                raise
            return _download_by_name(name, revision, files)
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub, and log in with `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        reason = "there is no such repository, or it is private; check the name, or log in"
    except (errors.HfHubHTTPError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:400]
    raise ValueError(f"{name} is no folder, and the hub did not serve it: {reason}")


def _download_by_name(name: str, revision: str | None, files: list[str]) -> Path:
    """For a mirror that serves a repository's files, and no list of them."""
    from huggingface_hub import hf_hub_download

    folder = None
    for file in files:
        try:
            folder = Path(hf_hub_download(name, file, revision=revision)).parent
            revision = folder.name
        except Exception as error:  # the client has several kinds for a missing file
            if not _is_absent(error):
                raise
    if folder is None:
        raise FileNotFoundError(f"it has none of {', '.join(files)}")
    return folder


def _is_absent(error: BaseException) -> bool:
    """Whether the server said so. A file that could not be reached must not count as absent."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    return getattr(response, "status_code", None) == 404
