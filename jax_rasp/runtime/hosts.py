"""Join several hosts, and send values from the first to the others."""

import os

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from jaxtyping import PyTree

from stats.errors import InputError

_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")


def _owns_what_it_sees() -> bool:
    """Whether the launcher starts one process on each host, or gives each process its own GPUs."""
    if on_this_host := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return on_this_host == "1"
    tasks, nodes = os.environ.get("SLURM_NTASKS"), os.environ.get("SLURM_STEP_NUM_NODES")
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ
    return tasks is not None and (tasks == nodes or is_bound)


def _local_device_ids() -> list[int] | None:
    """Given None, JAX takes one GPU for each process of a job. An empty list restricts nothing."""
    return [] if _owns_what_it_sees() and not os.environ.get("JAX_LOCAL_DEVICE_IDS") else None


def join() -> bool:
    """Join the hosts that the environment names, or those of the Slurm, MPI or TPU job.
    Returns whether this is the first."""
    address, count, number = (os.environ.get(name) for name in _VARIABLES)
    try:
        if not (address and count and number):
            jax.distributed.initialize(local_device_ids=_local_device_ids())
        elif 0 <= int(number) < int(count):
            # JAX would listen on every interface, even for a job on one machine.
            is_local = address.startswith(("localhost:", "127.", "[::1]:"))
            jax.distributed.initialize(
                address,
                int(count),
                int(number),
                cluster_detection_method="deactivate",
                coordinator_bind_address=address if is_local else None,
            )
        else:
            raise ValueError(f"there is no process {number} among {count}")
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {str(error).splitlines()[0].rstrip('.')}.\n"
            f"Start the command with srun or mpirun, or set {', '.join(_VARIABLES)}."
        ) from error
    return jax.process_index() == 0


def from_first_host(arrays: PyTree) -> PyTree:
    """The first host's values, bit for bit. The others pass arrays of the same shapes and types."""
    leaves, tree = jax.tree.flatten(arrays)
    raw = broadcast_one_to_all([np.frombuffer(leaf.tobytes(), np.uint8) for leaf in leaves])
    return jax.tree.unflatten(
        tree,
        [
            received.astype(np.uint8).view(leaf.dtype).reshape(leaf.shape)
            for received, leaf in zip(raw, leaves, strict=True)
        ],
    )


def text_from_first_host(text: str = "") -> str:
    content = np.frombuffer(text.encode(), np.uint8)
    size = int(from_first_host(np.array(len(content))))
    return from_first_host(np.resize(content, size)).tobytes().decode()
