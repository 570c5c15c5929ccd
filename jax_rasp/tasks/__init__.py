"""The four tasks of Melamed and Huang, "Identifying latent algorithms in Transformers via RASP"."""

from types import MappingProxyType

from jax_rasp.tasks.built_in import COPY, COUNT, DEDUP, SORT

TASKS = MappingProxyType({task.name: task for task in (COPY, SORT, COUNT, DEDUP)})
