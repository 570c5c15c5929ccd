"""Where two programs that solve one task would write different tokens."""

import numpy as np

from jax_rasp.language.program import Program
from jax_rasp.tasks.pairs import Mask, SequencePairs
from jax_rasp.tasks.task import Rows
from jax_rasp.tasks.tracing import trace_rows


def disputed_outputs(rival: Program, corrupted: Rows, pairs: SequencePairs) -> Mask:
    """The scored outputs of some corrupted sequences where `rival` writes another token."""
    return pairs.kept & (trace_rows(rival, corrupted[pairs.base]).output != pairs.expected)


def disputed_swaps(rival: Program, rows: Rows, pairs: SequencePairs) -> Mask:
    """Those of the outputs that a swap changes which `rival` does not write, whichever of its own
    intermediates is swapped at the same positions."""
    disputed, sources = pairs.changed.copy(), trace_rows(rival, rows[pairs.source])
    for name, values in sources.intermediates.items():
        swapped = trace_rows(rival, rows[pairs.base], {name: (pairs.swapped, values)})
        disputed &= np.asarray(swapped.output != pairs.expected)
    return disputed
