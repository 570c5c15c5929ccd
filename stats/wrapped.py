"""A user's own module and the sites in it, as far as that is the same in both frameworks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from stats.edits import Edit, Site
from stats.errors import InputError

Ids = Int[np.ndarray, "batch seq"]
Hook = Callable[[Any], Any]
SiteHook = Callable[[Site, Any], Any]
"""It gets a site and an array of the module's framework, and gives what takes that one's place."""
Draw = Callable[[Float[np.ndarray, "*shape"]], Float[np.ndarray, "*shape"]]

_ARGUMENTS = {"block": "blocks", "attention": "attention", "mlp": "mlp"}


class Shape(NamedTuple):
    """What a trial of a module has shown."""

    width: int
    longest: int
    """It runs on texts of up to so many tokens, and maybe on longer ones."""
    by_token: bool = False
    """Whether the last block's output may go on as texts of one token each. That gives the logits
    at any position, even in a module that returns only the last."""


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def with_first(output: Any, first: Any) -> Any:
    if not (isinstance(output, tuple | list) and output):
        return first
    return getattr(output, "_make", type(output))([first, *output[1:]])


def with_first_argument(change: Hook, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """A block's arguments, with the stream among them changed."""
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, kwargs | {name: change(kwargs[name])}


def logits_of(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits")
    return output.logits if hasattr(output, "logits") else first_of(output)


def unchanged(site: Site, value: Any) -> Any:
    return value


class Wrapped(ABC):
    """It holds no copy, so it sees the weights as they are when it is used."""

    def __init__(
        self, net: Any, parts: Mapping[str, Iterable[Any] | None], untrained: Any = None
    ) -> None:
        """`parts` has a module for each layer, of `block` and maybe of `attention` and `mlp`."""
        self.net, self.name = net, type(net).__name__
        path_of = {id(module): path for path, module in self._named_modules(net)}
        self.paths: dict[Site, str] = {}
        for part, given in parts.items():
            if given is None and part != "block":
                continue
            modules = list(given) if isinstance(given, Iterable) else []
            if part == "block":
                self.depth = len(modules)
            is_inside = all(id(module) in path_of for module in modules)
            if not (modules and is_inside and len(modules) == self.depth):
                raise InputError(
                    f"{_ARGUMENTS[part]} must list modules of this {self.name}, one for each layer."
                )
            self.paths |= {Site(at, part): path_of[id(each)] for at, each in enumerate(modules)}
        self.untrained: Wrapped | None = None
        if untrained is not None:
            self.untrained = self.around(
                untrained.net if isinstance(untrained, Wrapped) else untrained
            )

    @abstractmethod
    def _named_modules(self, net: Any) -> Iterator[tuple[str, Any]]:
        """None, if `net` is no module of this framework."""

    @abstractmethod
    def _hook(self, module: Any, on_input: Hook | None, on_output: Hook) -> AbstractContextManager:
        """Inside, they change the module's first argument and its first output."""

    @abstractmethod
    def array_like(self, values: np.ndarray, like: Any) -> Any:
        """With the dtype and the device of `like`."""

    @abstractmethod
    def logits(self, ids: Ids, on_input: SiteHook, on_output: SiteHook) -> Any:
        """Of one plain pass, `hooked` and without dropout."""

    @abstractmethod
    def weights(self) -> Iterator[np.ndarray]:
        """As bytes, with the buffers."""

    @property
    @abstractmethod
    def placement(self) -> tuple[str, str]:
        """The names of its device and its dtype."""

    @abstractmethod
    def redrawn(self, draw: Draw) -> Self:
        """A copy, in which `draw` has replaced each parameter and no buffer."""

    @abstractmethod
    def model(self, shape: Shape) -> Any:
        """A `Model` for the engine. The weights must not change while it is in use."""

    def require_runs(self, ids: Ids) -> None:
        """Raise the module's own error, if it has one for these ids."""
        self.logits(ids, unchanged, unchanged)

    def around(self, net: Any) -> Self:
        """The same sites in another module of the same architecture."""
        if missing := set(self.paths.values()) - dict(self._named_modules(net)).keys():
            raise InputError(
                f"The untrained model must be built like {self.name}, but lacks {min(missing)}."
            )
        other = copy(self)
        other.net, other.untrained = net, None
        return other

    def modules(self) -> dict[Site, Any]:
        by_path = dict(self._named_modules(self.net))
        return {site: by_path[path] for site, path in self.paths.items()}

    def require_site(self, site: Site) -> None:
        if site.part == "head":
            raise InputError(f"{self.name} has no single heads to study. Use another part.")
        if site.layer >= self.depth:
            raise InputError(f"The layers run from 0 to {self.depth - 1}, not {site.layer}.")
        if Site(0, site.part) not in self.paths:
            raise InputError(
                f"{self.name} was wrapped without the part {site.part}. Give subspan.wrap "
                f"{site.part}=, with that module of each layer."
            )

    @contextmanager
    def hooked(self, on_input: SiteHook, on_output: SiteHook) -> Iterator[None]:
        """Inside, they act on the stream that each block takes, and on what each site returns."""
        with ExitStack() as undo:
            for site, module in self.modules().items():
                before = partial(on_input, site) if site.part == "block" else None
                undo.enter_context(self._hook(module, before, partial(on_output, site)))
            yield

    def editing(self, edit: Edit) -> AbstractContextManager[None]:
        """Inside, every call of the module has the edit at every position."""
        self.require_site(edit.site)
        fields = {name: x for name, x in vars(edit).items() if isinstance(x, np.ndarray)}

        def change(site: Site, x: Any) -> Any:
            if site != edit.site:
                return x
            edit.require_fit(1, x.shape[-1])
            arrays = {name: self.array_like(values, x) for name, values in fields.items()}
            return replace(edit, **arrays).apply(x)

        return self.hooked(unchanged, change)
