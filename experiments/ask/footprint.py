"""How much of the host's memory the study of a table takes."""

from experiments.ask.question import Question
from experiments.ask.reading import MARKS_A_READ, sites_for_mean
from experiments.language_models.source import Source
from experiments.tables.positions import MEAN, POOLED

_BYTES_TO_WORK = 1.5e8  # for compiling the probes and drawing the report
_BYTES_A_TOKEN = 64
_TOKENS_A_PASS = 1024
# In widths for each token: what a forward pass holds at once, and a backward pass for each layer.
_FORWARD, _BACKWARD = 40, 16


def bytes_needed(question: Question, source: Source, *, with_weights: bool) -> float:
    lengths, positions = [len(ids) for ids in question.prompts], question.positions
    per_part = len(question.layers) * source.width
    # Both models' activations, a fifth's gradients, and the copies of one position and part.
    values = len(lengths) * per_part * (2.2 * len(positions) * len(question.sites) + 8)
    if not positions.keys().isdisjoint(POOLED):
        # A layer's heads are about one width together, so head 0 stands for them all.
        sites = [site for site in sites_for_mean(question.sites_to_read) if not site.head]
        values += min(sum(lengths), MARKS_A_READ + max(lengths)) * len(sites) * source.width
    if source.device.type == "cpu":
        swaps = question.choices is not None and set(positions) != {MEAN}
        widths = _FORWARD + (_BACKWARD * source.depth if swaps else 0)
        values += max(_TOKENS_A_PASS, *lengths) * widths * source.width
    weights = source.bytes_on_host() if with_weights else 0
    return weights + _BYTES_TO_WORK + _BYTES_A_TOKEN * sum(lengths) + 4 * values
