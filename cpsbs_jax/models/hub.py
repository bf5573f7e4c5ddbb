"""Files from the Hugging Face hub."""

from pathlib import Path


def download(name: str, revision: str | None, files: list[str]) -> Path:
    """The folder of a repository's commit, with those of `files` that it has."""
    # Imported here because it is slow, and a folder does not need it.
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub, and log in with `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        reason = "there is no such repository, or it is private; check the name, or log in"
    except (errors.HfHubHTTPError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:400]
    raise ValueError(f"{name} is no folder, and the hub did not serve it: {reason}")
