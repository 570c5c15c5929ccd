"""One call of a model on a layout: edit activations and take logits, or read activations.

Each runs the model's own forward, so its final norm, head and logit scaling apply.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from llm_bridge.forward.edits import Stack, apply_edits, edits_by_site, stack_edits
from llm_bridge.forward.kernels import replaced_forward
from llm_bridge.forward.layouts import Layout, Slots, TailCopies
from llm_bridge.forward.precision import in_float32
from llm_bridge.forward.sites import Hidden, Sites
from llm_bridge.forward.state import input_device, to_device
from llm_bridge.loading.models import Model
from stats.edits import CLEAN, Intervention, Site

Logits = Float[Tensor, "intervention answer vocab"]
"""With foils, the last axis has only the inputs' `contrasts`."""
Rows = Float[Tensor, "token width"]
Index = Int[Tensor, "row_and_column token"]


class AllRead(Exception):
    """Ends a forward pass once nothing more is wanted from it."""


def _index(slots: Slots, device: torch.device) -> Index:
    return to_device(torch.from_numpy(slots.reshape(2, -1)), device)


def _take(hidden: Hidden, index: Index) -> Rows:
    return hidden[tuple(index.to(hidden.device))]


def _put(hidden: Hidden, index: Index, rows: Rows, *, in_place: bool = False) -> Hidden:
    put = hidden.index_put_ if in_place else hidden.index_put
    return put(tuple(index.to(hidden.device)), rows.to(hidden.dtype))


def _edit_variants(
    stack: Stack, count: int, index: Index, in_place: bool, hidden: Hidden
) -> Hidden:
    """`index` has the marks of each of the `count` edits' variants in turn."""
    changed = apply_edits(_take(hidden, index).unflatten(0, (count, -1)), stack)
    return _put(hidden, index, changed.flatten(0, 1), in_place=in_place)


def _without_last_slots(value: Any, total: int, absent: int) -> Any:
    """Cut a block's argument that covers `total` slots, by the usual layout for its rank."""
    if isinstance(value, tuple):
        return tuple(_without_last_slots(item, total, absent) for item in value)
    if not isinstance(value, Tensor) or value.ndim not in (1, 2, 3, 4):
        return value
    axis = {1: 0, 2: 1, 3: 1, 4: 2}[value.ndim]
    if value.shape[axis] != total:
        return value
    value = value.narrow(axis, 0, total - absent)
    is_mask = value.ndim == 4 and value.shape[3] >= total  # its keys include the cached ones
    return value.narrow(3, 0, value.shape[3] - absent) if is_mask else value


@contextmanager
def _copying_tails(sites: Sites, tail_copies: TailCopies) -> Iterator[None]:
    """Inside, each copy of the tails is left out of the layers that it skips."""
    (batch, tail), copies = tail_copies.tails.shape, len(tail_copies.after_layers)
    total = tail_copies.start + copies * tail

    def shorten(absent: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        cut = {name: _without_last_slots(value, total, absent) for name, value in kwargs.items()}
        return _without_last_slots(args, total, absent), cut

    def join(count: int, hidden: Hidden) -> Hidden:
        tails = hidden.take_along_dim(tail_copies.tails.to(hidden.device)[..., None], dim=1)
        return torch.cat([hidden, tails.repeat(1, count, 1)], dim=1)

    with ExitStack() as undo:
        for layer, block in enumerate(sites.blocks):
            if waiting := copies - bisect_left(tail_copies.after_layers, layer):
                hook = partial(shorten, waiting * tail)
                undo.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            if joining := tail_copies.after_layers.count(layer):
                undo.enter_context(sites.hook(Site(layer), partial(join, joining), batch))
        yield


def _two_logits(
    head: nn.Linear, words: Int[Tensor, "token 2"], x: Float[Tensor, "1 token width"]
) -> Float[Tensor, "1 token 2"]:
    words, x = words.to(head.weight.device), x.to(head.weight.device)
    logits = (head.weight[words].float() * x[0, :, None].float()).sum(dim=2)
    return (logits if head.bias is None else logits + head.bias[words])[None]


def _logits_of_sets(
    head: nn.Linear, words: Int[np.ndarray, "token word"], x: Float[Tensor, "1 token width"]
) -> Float[Tensor, "1 token word"]:
    """Sets share most of their words, so each distinct one is computed once for every token."""
    distinct, places = np.unique(words, return_inverse=True)
    rows, columns = (
        to_device(torch.from_numpy(at), head.weight.device)
        for at in (distinct, places.reshape(words.shape))
    )
    bias = None if head.bias is None else head.bias[rows].float()
    logits = nn.functional.linear(x.to(rows.device).float(), head.weight[rows].float(), bias)
    return logits.take_along_dim(columns[None], dim=2)


def answer_logits(model: Model, layout: Layout, *, skip_vocabulary: bool = False) -> Logits:
    """The head runs in float32, on the answering slots alone. With `skip_vocabulary` and foils, a
    plain linear head computes only the few logits that are wanted, which may halve the cost."""
    device, head = input_device(model), model.get_output_embeddings()
    index, narrowed, words = _index(layout.answering, device), False, None
    if layout.contrasts is not None:
        each_variant = np.tile(layout.contrasts, (layout.answering.shape[1], 1))
        words = to_device(torch.from_numpy(each_variant), device)

    def narrow(_: nn.Module, args: Any) -> Any:
        nonlocal narrowed
        narrowed = True
        return (_take(args[0], index)[None], *args[1:])

    is_plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter
    skipping = skip_vocabulary and words is not None and is_plain and not head.weight.is_meta
    with ExitStack() as undo:
        undo.enter_context(head.register_forward_pre_hook(narrow))
        if skipping and words is not None:
            two = partial(_two_logits, head, words)
            many = partial(_logits_of_sets, head, each_variant)
            undo.enter_context(replaced_forward(head, two if words.shape[1] == 2 else many))
        elif model.dtype != torch.float32:
            undo.enter_context(in_float32(head))
        logits = model(**layout.arguments).logits
    # A model may use its head's weights without calling it.
    logits = logits[0] if narrowed else _take(logits, index)
    if words is not None and not (skipping and narrowed):
        logits = logits.take_along_dim(words.to(logits.device), dim=1)
    return logits.unflatten(0, layout.answering.shape[1:]).float()


def _mlp_only_at(sites: Sites, layer: int, index: Index) -> AbstractContextManager[None]:
    """The highest block that matters needs its MLP only at the slots that are read. The others get
    NaN, which shows in the result if the block reads them after all."""
    mlp = None if sites.are_given else getattr(sites.blocks[layer], "mlp", None)
    if mlp is None or any(isinstance(part, nn.Conv1d) for part in mlp.modules()):
        return nullcontext()  # a convolution mixes the positions
    whole = mlp.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and args[0].ndim == 3:
            marked = _take(args[0], index)[:, None]
            output = whole(marked)
            if isinstance(output, Tensor) and output.shape == marked.shape:
                return _put(output.new_full(args[0].shape, torch.nan), index, output[:, 0])
        return whole(*args, **kwargs)

    return replaced_forward(mlp, forward)


def _answering_in(layer: int, layout: Layout) -> Slots:
    """The answering slots of the variants that do not skip `layer`. The last one skips none."""
    skipped = layout.tail_copies.after_layers if layout.tail_copies else []
    return layout.answering[:, [*range(bisect_left(skipped, layer)), -1]]


@contextmanager
def _editing(
    model: Model,
    sites: Sites,
    layout: Layout,
    interventions: Sequence[Intervention],
    *,
    in_place: bool = False,
) -> Iterator[None]:
    """Inside, intervention i applies to the layout's variant i. `in_place` is for the heads, each
    of whose edits would otherwise copy the outputs of them all."""
    device = input_device(model)
    with ExitStack() as undo:
        for site, edits in edits_by_site(interventions):
            stack = stack_edits(list(edits.values()), layout.marks.shape[2], device)
            index = _index(layout.marks[:, list(edits)], device)
            overwrites = in_place and site.part == "head"
            change = partial(_edit_variants, stack, len(edits), index, overwrites)
            undo.enter_context(sites.hook(site, change, layout.batch))
        yield


def edited_logits(
    model: Model,
    sites: Sites,
    layout: Layout,
    interventions: Sequence[Intervention],
    *,
    shortcuts: bool = False,
    skip_vocabulary: bool = False,
) -> Logits:
    """Intervention i applies to the layout's variant i. `shortcuts` leaves out what no wanted
    logit depends on."""
    # A backward pass needs what they overwrite, and would spread the NaN of what they leave out.
    shortcuts = shortcuts and not torch.is_grad_enabled()
    with ExitStack() as undo:
        if layout.tail_copies:  # hooked first, so that a copy is made before any edit
            undo.enter_context(_copying_tails(sites, layout.tail_copies))
        undo.enter_context(_editing(model, sites, layout, interventions, in_place=shortcuts))
        top = len(sites.blocks) - 1
        if shortcuts and Site(top, "mlp") not in dict(edits_by_site(interventions)):
            answering = _index(_answering_in(top, layout), input_device(model))
            undo.enter_context(_mlp_only_at(sites, top, answering))
        return answer_logits(model, layout, skip_vocabulary=skip_vocabulary)


def read_marks(
    model: Model,
    sites: Sites,
    layout: Layout,
    wanted: Sequence[Site],
    *,
    shortcut: bool,
    under: Intervention = CLEAN,
) -> list[Rows]:
    """The activations of each distinct site. The pass stops at the last of them."""
    device, found = input_device(model), {}
    index = _index(layout.marks, device)

    def keep(site: Site, hidden: Hidden) -> Hidden:
        found[site] = _take(hidden, index).to(device, torch.float32)
        if len(found) == len(wanted):
            raise AllRead
        return hidden

    top = max(0, *(site.layer for site in wanted))
    with _editing(model, sites, layout, [under]), ExitStack() as undo:
        for site in wanted:
            undo.enter_context(sites.hook(site, partial(keep, site), layout.batch))
        if shortcut and Site(top, "mlp") not in wanted:
            undo.enter_context(_mlp_only_at(sites, top, index))
        with suppress(AllRead):
            model(**layout.arguments)
    return [found[site] for site in wanted]


def gradients_of(value: Float[Tensor, ""], leaves: Sequence[Tensor]) -> list[Tensor]:
    """Zeros for a leaf that the value does not depend on."""
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(value, leaves, materialize_grads=True))
