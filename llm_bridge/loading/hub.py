"""Find a model by hub name or folder, and identify its version, without loading it."""

import hashlib
import json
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
ADAPTER_CONFIG = "adapter_config.json"

_unreachable: set[str] = set()  # names for which the hub has failed once, and is not tried again


class Location(NamedTuple):
    source: str
    """A folder, or the name of a repository on the hub."""
    commit: str | None
    """None for a user's own folder."""
    base: str | None = None
    """Of a PEFT adapter: the name of the model that it adapts."""


def split_revision(name: str) -> tuple[str, str | None]:
    """`owner/model@revision` names a branch, tag or commit. A folder's name is left whole."""
    repository, _, revision = name.partition("@")
    return (name, None) if Path(name).is_dir() else (repository, revision or None)


def _base_of(adapter: str, config: Path) -> str:
    try:
        settings = json.loads(config.read_bytes())
        base, revision = settings["base_model_name_or_path"], settings.get("revision")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"Cannot read the {ADAPTER_CONFIG} of {adapter}: {error!r}") from error
    if not base or not isinstance(base, str):
        raise InputError(
            f"The adapter {adapter} names no base model. Write one under base_model_name_or_path "
            f"in its {ADAPTER_CONFIG}."
        )
    return f"{base}@{revision}" if revision and not Path(base).is_dir() else base


def _hub_answers(name: str, file: str) -> bool:
    """One request. Left to themselves, the libraries would retry for each file, for minutes."""
    if name in _unreachable or constants.HF_HUB_OFFLINE:
        return False
    repository, revision = split_revision(name)
    try:
        get_hf_file_metadata(hf_hub_url(repository, file, revision=revision))
    except Exception:  # the hub's HTTP library, and so its errors, differ between versions
        logging.getLogger(__name__).warning(
            "The hub gave no answer about %s, so the copy in the local cache is used.", name
        )
        _unreachable.add(name)
        return False
    return True


def _on_the_hub(name: str) -> tuple[str, Path]:
    """Where to load from, and the configuration of the model or else of the adapter."""
    repository, revision = split_revision(name)
    for file in (_CONFIG, ADAPTER_CONFIG):
        cached = try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str) and not _hub_answers(name, file):
            return str(Path(cached).parent), Path(cached)
    try:
        return repository, Path(hf_hub_download(repository, _CONFIG, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return repository, Path(hf_hub_download(repository, ADAPTER_CONFIG, revision=revision))


def _find(name: str) -> Location:
    if Path(name).is_dir():
        if Path(name, _CONFIG).is_file():
            return Location(name, None)
        if Path(name, ADAPTER_CONFIG).is_file():
            return Location(name, None, _base_of(name, Path(name, ADAPTER_CONFIG)))
        raise InputError(
            f"The folder {name} has no config.json. Name a folder written by save_pretrained."
        )
    if Path(repository := split_revision(name)[0]).is_dir():
        raise InputError(f"{repository} is a folder, and only a hub model has revisions.")
    try:
        source, config = _on_the_hub(name)
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(f"Cannot find the model {name!r}: {_cause(error)}") from error
    base = _base_of(name, config) if config.name == ADAPTER_CONFIG else None
    return Location(source, config.parent.name, base)


def locate(name: str) -> Location:
    """Without a hub, a cached model is loaded from its folder in the cache."""
    found = _find(name)
    try:
        if found.base and _find(found.base).base:
            raise InputError(f"{found.base} is an adapter too. Merge it into its own base.")
    except InputError as error:
        raise InputError(
            f"{name} is an adapter, whose {ADAPTER_CONFIG} names a base that cannot be used. "
            f"{error}"
        ) from error
    return found


def local_file(place: Location, file: str) -> Path | None:
    """One file of a model, which is downloaded if it is on the hub. None if there is none."""
    if Path(place.source).is_dir():
        return Path(place.source, file) if Path(place.source, file).is_file() else None
    try:
        return Path(hf_hub_download(place.source, file, revision=place.commit))
    except errors.RemoteEntryNotFoundError:
        return None


def model_version(name: str) -> str:
    """The hub's commit, or for a folder a hash of its files' names, sizes and times. That of an
    adapter includes its base's."""
    _, version, base = locate(name)
    if version is None:
        files = sorted(file for file in Path(name).iterdir() if file.suffix in _MODEL_FILES)
        listing = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        version = hashlib.sha256(repr(listing).encode()).hexdigest()
    return f"{version}+{model_version(base)}" if base else version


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
