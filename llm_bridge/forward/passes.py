"""One call of a model on a layout: edit activations and take logits, or read activations.

Each runs the model's own forward, so its final norm, head and logit scaling apply.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from llm_bridge.forward.kernels import replaced_forward
from llm_bridge.forward.layouts import Growth, Layout, Slots
from llm_bridge.forward.precision import in_float32
from llm_bridge.forward.sites import Hidden, Sites
from llm_bridge.forward.state import input_device, to_device
from llm_bridge.loading.models import Model
from stats.edits import Edit, Site

Logits = Float[Tensor, "edit answer vocab"]
"""With foils, the last axis has only the answer and its foil."""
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


def apply_edit(x: Rows, edit: Edit) -> Rows:
    """x + (toward − x) readᵀ write + shift, in float32. The edit may hold tensors."""

    def tensor(values: Any) -> Tensor:
        if not isinstance(values, Tensor):
            values = torch.from_numpy(np.array(values, dtype=np.float32))
        return to_device(values, x.device)

    x = x.float()
    if edit.read is not None:
        x = x + (tensor(edit.toward) - x) @ tensor(edit.read).T @ tensor(edit.write)
    elif edit.toward is not None:
        x = tensor(edit.toward).expand_as(x)
    return x if edit.shift is None else x + tensor(edit.shift)


def _edit_variants(edits: Sequence[Edit], index: Index, in_place: bool, hidden: Hidden) -> Hidden:
    """`index` has the marks of each edit's variant in turn."""
    x = _take(hidden, index)
    marks = len(x) // len(edits)
    if all(edit.read is None and edit.shift is None for edit in edits):
        # Whole replacements go to the device together: a study has hundreds for each text.
        vectors = [np.broadcast_to(np.asarray(edit.toward), (marks, x.shape[1])) for edit in edits]
        changed = apply_edit(x, Edit.swap(edits[0].site, np.concatenate(vectors)))
    else:
        changed = torch.cat(list(map(apply_edit, x.split(marks), edits)))
    return _put(hidden, index, changed, in_place=in_place)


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
def _growing(sites: Sites, growth: Growth) -> Iterator[None]:
    """Inside, each copy of the tails is left out of the layers that it skips."""
    (batch, tail), copies = growth.tails.shape, len(growth.after_layers)
    total = growth.start + copies * tail

    def shorten(absent: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        cut = {name: _without_last_slots(value, total, absent) for name, value in kwargs.items()}
        return _without_last_slots(args, total, absent), cut

    def join(count: int, hidden: Hidden) -> Hidden:
        tails = hidden.take_along_dim(growth.tails.to(hidden.device)[..., None], dim=1)
        return torch.cat([hidden, tails.repeat(1, count, 1)], dim=1)

    with ExitStack() as undo:
        for layer, block in enumerate(sites.blocks):
            if waiting := copies - bisect_left(growth.after_layers, layer):
                hook = partial(shorten, waiting * tail)
                undo.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            if joining := growth.after_layers.count(layer):
                undo.enter_context(sites.hook(Site(layer), partial(join, joining), batch))
        yield


def _two_logits(
    head: nn.Linear, words: Int[Tensor, "token 2"], x: Float[Tensor, "1 token width"]
) -> Float[Tensor, "1 token 2"]:
    words, x = words.to(head.weight.device), x.to(head.weight.device)
    logits = (head.weight[words].float() * x[0, :, None].float()).sum(dim=2)
    return (logits if head.bias is None else logits + head.bias[words])[None]


def answer_logits(model: Model, layout: Layout, *, skip_vocabulary: bool = False) -> Logits:
    """The head runs in float32, on the answering slots alone. With `skip_vocabulary` and foils, a
    plain linear head computes only the two logits that are wanted, which may halve the cost."""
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
            undo.enter_context(replaced_forward(head, partial(_two_logits, head, words)))
        elif model.dtype != torch.float32:
            undo.enter_context(in_float32(head))
        logits = model(**layout.arguments).logits
    # A model may use its head's weights without calling it.
    logits = logits[0] if narrowed else _take(logits, index)
    if words is not None and not (skipping and narrowed):
        logits = logits.take_along_dim(words.to(logits.device), dim=1)
    return logits.unflatten(0, layout.answering.shape[1:]).float()


def _mlp_only_at(block: nn.Module, index: Index) -> AbstractContextManager[None]:
    """The highest block that matters needs its MLP only at the slots that are read. The others get
    NaN, which shows in the result if the block reads them after all."""
    mlp = getattr(block, "mlp", None)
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
    skipped = layout.growth.after_layers if layout.growth else []
    return layout.answering[:, [*range(bisect_left(skipped, layer)), -1]]


def edited_logits(
    model: Model,
    sites: Sites,
    layout: Layout,
    edits: Sequence[Edit],
    *,
    shortcuts: bool = False,
) -> Logits:
    """Edit i applies to the layout's variant i. `shortcuts` is for a packed layout, and leaves out
    what no wanted logit depends on."""
    variants_by_site: dict[Site, list[int]] = {}
    for variant, edit in enumerate(edits):
        if edit.toward is not None or edit.shift is not None:
            variants_by_site.setdefault(edit.site, []).append(variant)
    with ExitStack() as undo:
        if layout.growth:  # hooked first, so that a copy is made before any edit
            undo.enter_context(_growing(sites, layout.growth))
        for site, variants in variants_by_site.items():
            index = _index(layout.marks[:, variants], input_device(model))
            # Otherwise each head's edit would copy the outputs of all the heads.
            in_place = shortcuts and site.part == "head" and not torch.is_grad_enabled()
            change = partial(_edit_variants, [edits[at] for at in variants], index, in_place)
            undo.enter_context(sites.hook(site, change, layout.batch))
        top = len(sites.blocks) - 1
        # A backward pass would spread the NaN of the slots that are left out.
        if shortcuts and not torch.is_grad_enabled() and Site(top, "mlp") not in variants_by_site:
            answering = _index(_answering_in(top, layout), input_device(model))
            undo.enter_context(_mlp_only_at(sites.blocks[top], answering))
        return answer_logits(model, layout, skip_vocabulary=shortcuts)


def logits_with_one_patch_each(
    model: Model,
    sites: Sites,
    layout: Layout,
    layers: Sequence[int],
    vectors: Float[np.ndarray, "text width"],
    *,
    shortcut: bool,
) -> Float[Tensor, "text vocab"]:
    """Each text of a layout of whole texts has its one mark replaced, after its own layer."""
    device = input_device(model)
    with ExitStack() as undo:
        for layer in set(layers):
            texts = np.flatnonzero(np.equal(layers, layer))
            index, edit = (
                _index(layout.marks[:, :, texts], device),
                Edit.swap(Site(layer), vectors[texts]),
            )
            change = partial(_edit_variants, [edit], index, False)
            undo.enter_context(sites.hook(edit.site, change, layout.batch))
        if shortcut:
            undo.enter_context(_mlp_only_at(sites.blocks[-1], _index(layout.answering, device)))
        return answer_logits(model, layout)[0]


def read_marks(
    model: Model, sites: Sites, layout: Layout, wanted: Sequence[Site], *, shortcut: bool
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
    with ExitStack() as undo:
        for site in wanted:
            undo.enter_context(sites.hook(site, partial(keep, site), layout.batch))
        if shortcut and Site(top, "mlp") not in wanted:
            undo.enter_context(_mlp_only_at(sites.blocks[top], index))
        with suppress(AllRead):
            model(**layout.arguments)
    return [found[site] for site in wanted]


def mark_gradients(
    model: Model,
    sites: Sites,
    layout: Layout,
    wanted: Sequence[Site],
    objective: Callable[[Logits], Float[Tensor, ""]],
) -> list[Rows]:
    """The gradient of `objective` with respect to each distinct site's activations."""
    index, nudges = _index(layout.marks, input_device(model)), {}

    def nudge(site: Site, hidden: Hidden) -> Hidden:
        x = _take(hidden, index)
        nudges[site] = torch.zeros_like(x, dtype=torch.float32, requires_grad=True)
        return _put(hidden, index, x + nudges[site])

    with ExitStack() as undo:
        for site in wanted:
            undo.enter_context(sites.hook(site, partial(nudge, site), layout.batch))
        value = objective(answer_logits(model, layout))
    leaves = [nudges[site] for site in wanted]
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(value, leaves, materialize_grads=True))
