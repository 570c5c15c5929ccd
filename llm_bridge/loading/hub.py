"""Find a model by hub name or folder, and identify its version, without loading it."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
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

_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# What loading reads from a folder, beside the shards that an index names.
_LOADED = (
    *(_CONFIG, *_WEIGHTS, ADAPTER_CONFIG, "adapter_model.safetensors"),
    *("tokenizer*.json", "*.model", "vocab.*", "merges.txt", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*"),
)

_unreachable: set[str] = set()  # names for which the hub has failed once, and is not tried again
_finder: ContextVar[Callable[[str], "Location"]] = ContextVar("finder")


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


@cache
def _commit_holds(place: Location, file: str) -> bool:
    if cached := try_to_load_from_cache(place.source, file, revision=place.commit):
        return isinstance(cached, str)  # or else it is known to be absent
    try:
        get_hf_file_metadata(hf_hub_url(place.source, file, revision=place.commit))
    except errors.HfHubHTTPError:
        return False
    return True


def _holds(place: Location, file: str) -> bool:
    folder = Path(place.source)
    return (folder / file).is_file() if folder.is_dir() else _commit_holds(place, file)


def _place_of(name: str) -> Location:
    if Path(name).is_dir():
        return Location(name, None)
    if Path(repository := split_revision(name)[0]).is_dir():
        raise InputError(f"{repository} is a folder, and only a hub model has revisions.")
    try:
        source, config = _on_the_hub(name)
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise InputError(f"Cannot find the model {name!r}: {_cause(error)}") from error
    return Location(source, config.parent.name)


def _find(name: str) -> Location:
    """Trainers often save the base's config.json beside an adapter, so the weights decide."""
    place = _place_of(name)
    if _holds(place, ADAPTER_CONFIG):
        is_whole = _holds(place, _CONFIG) and any(_holds(place, file) for file in _WEIGHTS)
        if not is_whole and (adapter := local_file(place, ADAPTER_CONFIG)):
            return place._replace(base=_base_of(name, adapter))
    if place.commit is None and not _holds(place, _CONFIG):
        raise InputError(
            f"The folder {name} has no config.json. Name a folder written by save_pretrained."
        )
    return place


@contextmanager
def locating_once() -> Iterator[None]:
    """Inside, the hub is asked about a name only once, so that it also keeps to one commit."""
    previous = _finder.set(cache(_find))
    try:
        yield
    finally:
        _finder.reset(previous)


def locate(name: str) -> Location:
    """Without a hub, a cached model is loaded from its folder in the cache."""
    found = _finder.get(_find)(name)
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


def _loaded_files(folder: Path) -> list[Path]:
    files = {file for pattern in _LOADED for file in folder.glob(pattern)}
    with suppress(OSError, ValueError, LookupError, TypeError):  # loading names a damaged index
        shards = json.loads((folder / _WEIGHTS[1]).read_bytes())["weight_map"]
        files |= {folder / shards[name] for name in shards}
    with suppress(OSError, ValueError, LookupError, TypeError):
        files.add(folder / json.loads((folder / _CONFIG).read_bytes())["transformers_weights"])
    return sorted(filter(Path.is_file, files))


def _content(file: Path) -> tuple[str, str]:
    with file.open("rb") as opened:
        return file.name, hashlib.file_digest(opened, "sha256").hexdigest()


def model_version(name: str) -> str:
    """The hub's commit, or for a folder a hash of the files that are loaded from it. That of an
    adapter includes its base's."""
    _, version, base = locate(name)
    if version is None:
        with ThreadPoolExecutor() as pool:
            contents = list(pool.map(_content, _loaded_files(Path(name))))
        version = hashlib.sha256(repr(contents).encode()).hexdigest()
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
