"""Find a model by hub name or folder, and identify its version, without loading it."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from stats.errors import InputError

_MODEL_FILES = (".json", ".safetensors", ".model", ".txt")
_CONFIG = "config.json"

_unreachable: set[str] = set()  # names for which the hub has failed once, and is not tried again


class Location(NamedTuple):
    source: str
    """A folder, or the name of a repository on the hub."""
    commit: str | None
    """None for a user's own folder."""


def split_revision(name: str) -> tuple[str, str | None]:
    """`owner/model@revision` names a branch, tag or commit. A folder's name is left whole."""
    repository, _, revision = name.partition("@")
    return (name, None) if Path(name).is_dir() else (repository, revision or None)


def _require_model_folder(name: str) -> None:
    if Path(name, _CONFIG).is_file():
        return
    if Path(name, "adapter_config.json").is_file():
        raise InputError(
            f"{name} holds only a PEFT adapter. Load it in Python and pass it to study_model, "
            "or merge it and save the result."
        )
    raise InputError(
        f"The folder {name} has no config.json. Name a folder written by save_pretrained."
    )


def _hub_answers(name: str) -> bool:
    """One request. Left to themselves, the libraries would retry for each file, for minutes."""
    if name in _unreachable or constants.HF_HUB_OFFLINE:
        return False
    repository, revision = split_revision(name)
    try:
        get_hf_file_metadata(hf_hub_url(repository, _CONFIG, revision=revision))
    except Exception:  # the hub's HTTP library, and so its errors, differ between versions
        logging.getLogger(__name__).warning(
            "The hub gave no answer about %s, so the copy in the local cache is used.", name
        )
        _unreachable.add(name)
        return False
    return True


def locate(name: str) -> Location:
    """Without a hub, a cached model is loaded from its folder in the cache."""
    if Path(name).is_dir():
        _require_model_folder(name)
        return Location(name, None)
    repository, revision = split_revision(name)
    if Path(repository).is_dir():
        raise InputError(f"{repository} is a folder, and only a hub model has revisions.")
    try:
        cached = try_to_load_from_cache(repository, _CONFIG, revision=revision)
        if isinstance(cached, str) and not _hub_answers(name):
            return Location(str(Path(cached).parent), Path(cached).parent.name)
        config = Path(hf_hub_download(repository, _CONFIG, revision=revision))
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(f"Cannot find the model {name!r}: {_cause(error)}") from error
    return Location(repository, config.parent.name)


def model_version(name: str) -> str:
    """The hub's commit, or for a folder a hash of its files' names, sizes and times."""
    if commit := locate(name).commit:
        return commit
    files = sorted(file for file in Path(name).iterdir() if file.suffix in _MODEL_FILES)
    listing = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _cause(error: BaseException) -> str:
    # The hub client wraps a refusal in the same error as a dead network.
    if isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return "it is neither a folder nor a hub name such as openai-community/gpt2."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its licence on huggingface.co, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Name a branch, a tag or a commit."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no such folder or hub model. Check the spelling; if it is private, `hf auth login`."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 404:
            return "the hub has no config.json under that name and revision. Check the spelling."
        if status in (401, 403):
            return (
                f"no such folder, and the hub refused the name (HTTP {status}). "
                "Check the spelling; if it is gated or private, run `hf auth login`."
            )
        return f"the hub answered HTTP {status}. Try again later."
    return "it is not in the local cache, and the hub is offline. Connect, or name a folder."
