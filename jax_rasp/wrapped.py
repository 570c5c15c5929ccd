"""A user's own Flax NNX module, which runs whole in each pass with hooks on its sites."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import checkify
from jaxtyping import Array, Float, PyTree

from jax_rasp.decoder.model import Residual
from jax_rasp.decoder.passes import LaidOut, Padded, apply_edit, scores
from jax_rasp.decoder.precision import float32_products
from jax_rasp.model import FrozenModel, Placed
from stats.checks import as_numpy
from stats.edits import EMBEDDING, Edit, Intervention, Site
from stats.errors import InputError
from stats.inputs import Inputs, Scores, Search
from stats.subspace import Basis
from stats.wrapped import (
    Draw,
    Hook,
    Ids,
    Shape,
    SiteHook,
    Wrapped,
    first_of,
    logits_of,
    unchanged,
    with_first,
    with_first_argument,
)

Slots = list[list[LaidOut]]
"""Equally many edits for every site, most of them idle. So one compiled pass serves any sites."""


class WrappedFlax(Wrapped):
    def _named_modules(self, net: Any) -> Iterator[tuple[str, Any]]:
        for path, node in nnx.iter_graph(net) if isinstance(net, nnx.Module) else ():
            if isinstance(node, nnx.Module):
                yield ".".join(map(str, path)), node

    @contextmanager
    def _hook(self, module: Any, on_input: Hook | None, on_output: Hook) -> Iterator[None]:
        """NNX has no hooks, so the module takes on a subclass for a while."""
        plain: Any = type(module)

        def call(own: Any, *args: Any, **kwargs: Any) -> Any:
            if on_input:
                args, kwargs = with_first_argument(on_input, args, kwargs)
            output = plain.__call__(own, *args, **kwargs)
            return with_first(output, on_output(first_of(output)))

        hooked = type(plain)(plain.__name__, (plain,), {"__call__": call})
        object.__setattr__(module, "__class__", hooked)
        try:
            yield
        finally:
            object.__setattr__(module, "__class__", plain)

    @property
    def placement(self) -> tuple[str, str]:
        for weights in jax.tree.leaves(nnx.state(self.net, nnx.Param)):
            return next(iter(jnp.asarray(weights).devices())).platform, str(weights.dtype)
        raise InputError(f"{self.name} has no nnx.Param.")

    def array_like(self, values: np.ndarray, like: Array) -> Array:
        return jnp.asarray(values, like.dtype)

    def split(self) -> tuple[Callable[..., Any], PyTree]:
        """`logits` as a pure function of a state, and that state. It runs on a copy."""
        net = nnx.clone(self.net)
        net.eval()
        graph, state = nnx.split(net)

        def logits(state: PyTree, ids: Ids, on_input: SiteHook, on_output: SiteHook) -> Any:
            own = self.around(nnx.merge(graph, state, copy=True))
            with float32_products(), own.hooked(on_input, on_output):
                return logits_of(own.net(jnp.asarray(ids)))

        return logits, state

    def logits(self, ids: Ids, on_input: SiteHook, on_output: SiteHook) -> Any:
        logits, state = self.split()
        return logits(state, ids, on_input, on_output)

    def require_runs(self, ids: Ids) -> None:
        """Indices are checked, since past the end of a table JAX would take its last row."""
        logits, state = self.split()
        plain = partial(logits, on_input=unchanged, on_output=unchanged)
        error, _ = jax.jit(checkify.checkify(plain, checkify.index_checks))(state, ids)
        error.throw()

    def weights(self) -> Iterator[np.ndarray]:
        for weights in jax.tree.leaves(nnx.state(self.net, nnx.Not(nnx.RngState))):
            yield np.ravel(np.asarray(weights)).view(np.uint8)

    def redrawn(self, draw: Draw) -> Self:
        net = nnx.clone(self.net)
        params = nnx.state(net, nnx.Param)
        nnx.update(net, jax.tree.map(lambda w: self.array_like(draw(as_numpy(w)), w), params))
        return self.around(net)

    def model(self, shape: Shape) -> "FrozenModule":
        return FrozenModule(self, shape)


class FrozenModule(FrozenModel):
    def __init__(self, wrapped: WrappedFlax, shape: Shape) -> None:
        super().__init__(wrapped.depth, shape.width, shape.longest)
        self._wrapped, self._by_token = wrapped, shape.by_token
        self._sites = [Site(EMBEDDING), *wrapped.paths]
        self._logits, state = wrapped.split()
        # Weights that are pinned to their device draw the work there.
        self._state = jax.tree.map(lambda x: jax.device_put(x, getattr(x, "sharding", None)), state)
        self._read = jax.jit(lambda *given: self._forward(*given)[1])
        self._score, self._grad = jax.jit(self._scores), jax.jit(self._gradients)

    def _forward(
        self, state: PyTree, batch: Padded, slots: Slots
    ) -> tuple[Float[Array, "batch seq vocab"], list[Residual]]:
        """The logits, and each site's activations."""
        found, edits = {}, dict(zip(self._sites, slots, strict=True))

        def edited(site: Site, value: Array) -> Array:
            x = value.reshape(*batch.ids.shape, -1).astype(jnp.float32)
            for edit in edits[site]:
                x = jax.lax.cond(edit.marked.any(), apply_edit, lambda x, _: x, x, edit)
            found[site] = x
            is_apart = self._by_token and site == Site(self.depth - 1)
            return x.reshape((batch.ids.size, 1, -1) if is_apart else value.shape).astype(
                value.dtype
            )

        def on_input(site: Site, value: Array) -> Array:
            return edited(Site(EMBEDDING), value) if site.layer == 0 else value

        logits = self._logits(state, batch.ids, on_input, edited).astype(jnp.float32)
        return logits.reshape(*batch.ids.shape, -1), [found[site] for site in self._sites]

    def _scores(self, state: PyTree, batch: Padded, slots: Slots) -> tuple[Array, ...]:
        return scores(self._forward(state, batch, slots)[0], batch)

    def _gradients(self, state: PyTree, batch: Padded, slots: Slots) -> list[list[Residual]]:
        def total(shifts: list[list[Residual]]) -> Array:
            nudged = jax.tree.map(lambda shift, edit: edit._replace(shift=shift), shifts, slots)
            return jnp.where(batch.answering, self._scores(state, batch, nudged)[0], 0).sum()

        with float32_products():
            return jax.grad(total)([[edit.shift for edit in edits] for edits in slots])

    def _require_site(self, site: Site) -> None:
        self._wrapped.require_site(site)

    def _batches(self, inputs: Inputs) -> Iterator[tuple[np.ndarray, Padded]]:
        """No text is padded past a length that the module is known to take."""
        if len(longest := max(inputs.ids, key=len)) > self._positions:
            self._wrapped.require_runs(np.array([longest]))
            self._positions = len(longest)
        return super()._batches(inputs)

    def _in_slots(self, batch: Padded, interventions: Sequence[Placed]) -> Iterator[Slots]:
        shape = (*batch.ids.shape, self._width)
        zeros, square = jnp.zeros(shape), jnp.zeros((self._width, self._width))
        idle = LaidOut(jnp.zeros(batch.ids.shape, bool), square, zeros, zeros)
        for edits in interventions:
            slots: Slots = [[] for _ in self._sites]
            for site, edit in edits:
                toward, shift = (jnp.broadcast_to(x, shape) for x in (edit.toward, edit.shift))
                slots[self._sites.index(site)].append(edit._replace(toward=toward, shift=shift))
            count = 2 ** max(0, max(map(len, slots)) - 1).bit_length()
            yield [[*own, *[idle] * (count - len(own))] for own in slots]

    def _activations(self, batch: Padded, edits: Placed, top: int) -> Mapping[Site, Residual]:
        (slots,) = self._in_slots(batch, [edits])
        return dict(zip(self._sites, self._read(self._state, batch, slots), strict=True))

    def _calls(
        self, batch: Padded, interventions: Sequence[Placed], *, gradients: bool
    ) -> list[Callable[[], Any]]:
        def call(edits: Placed, slots: Slots) -> Any:
            if not gradients:
                return self._score(self._state, batch, slots)
            found = self._grad(self._state, batch, slots)
            return [found[self._sites.index(site)].pop(0) for site, _ in edits]

        each = zip(interventions, self._in_slots(batch, interventions), strict=True)
        return [partial(call, edits, slots) for edits, slots in each]

    def run(self, inputs: Inputs, interventions: Sequence[Intervention]) -> Scores:
        found = super().run(inputs, interventions)
        if np.isnan(found.log_probability).any():
            raise InputError(f"The logits of {self._wrapped.name} are not finite.")
        return found

    def search(self, inputs: Inputs, search: Search, ranks: Sequence[int]) -> list[Basis]:
        """A subspace of each rank. A text's answers all have the weight of its first."""
        differences = search.source - self.read(inputs, [search.site])[search.site]
        weights = search.weights[inputs.answer_starts[inputs.text_of_mark], None]
        optimizer = optax.adam(optax.cosine_decay_schedule(search.rate, len(search.batches)))

        def basis_of(columns: Array) -> Array:
            return jnp.linalg.qr(search.within @ columns)[0].T

        def change(marks: np.ndarray, columns: Array) -> Array:
            basis = basis_of(columns)
            return differences[marks] @ basis.T @ basis

        def learn(columns: Any) -> Basis:
            state = optimizer.init(columns)
            for step in search.batches:
                marks = inputs.marks_of(step)
                shift, pull_back = jax.vjp(partial(change, marks), columns)
                edit = Edit.steer(search.site, np.asarray(shift))
                ((slopes,),) = self.grad(inputs.take(step), [edit])
                (gradient,) = pull_back(jnp.float32(-weights[marks] * slopes / len(step)))
                updates, state = optimizer.update(gradient, state)
                columns += updates
            return np.asarray(basis_of(columns), np.float64)

        with float32_products():
            return [learn(jnp.float32(search.start[:, :rank])) for rank in ranks]
