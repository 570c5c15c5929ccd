"""The four tasks of Melamed and Huang, "Identifying latent algorithms in Transformers via RASP"."""

from types import MappingProxyType

from jax_rasp.tasks.count import COUNT
from jax_rasp.tasks.dedup import DEDUP
from jax_rasp.tasks.distinct import COPY, SORT

TASKS = MappingProxyType({task.name: task for task in (COPY, SORT, COUNT, DEDUP)})
