"""`--cluster`: this process's place among several hosts."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

CLUSTER_HELP = (
    "This host's place among several: RANK/COUNT, such as 0/4, or auto under Slurm, Open MPI or "
    "torchrun."
)
# The variables with a process's rank and the count of processes. An inner launcher comes first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def _place_from_launcher() -> str:
    """Return RANK/COUNT from the environment variables of the launcher that started the process."""
    for rank, count in _LAUNCHERS:
        if rank in os.environ and count in os.environ:
            return f"{os.environ[rank]}/{os.environ[count]}"
    raise ValueError("--cluster auto finds no launcher. Give RANK/COUNT, such as 0/4.")


class Cluster(NamedTuple):
    """This process's place among the hosts.

    Attributes:
        rank: Its number, from 0.
        hosts: The count of processes.
        coordinator: The HOST:PORT at which rank 0 listens. Only training needs it.
    """

    rank: int = 0
    hosts: int = 1
    coordinator: str | None = None

    @classmethod
    def parse(cls, text: str | None) -> "Cluster":
        """Read RANK/COUNT or "auto", either of which @HOST:PORT may follow. None is one host."""
        if text is None:
            return cls()
        place, _, coordinator = text.partition("@")
        if place == "auto":
            place = _place_from_launcher()
        match = re.fullmatch(r"(\d+)/(\d+)", place)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError(f"--cluster takes auto, or RANK/COUNT from 0/4 to 3/4, not {text!r}.")
        return cls(int(match[1]), int(match[2]), coordinator or None)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Connect the hosts, which then run in lockstep. JAX must not have run anything yet."""
        if self.hosts == 1:
            yield
            return
        if not self.coordinator:
            raise ValueError("To train, --cluster needs rank 0's address, as in auto@node1:8476.")
        import jax

        # JAX's own detection would choose a card again. Without it, a process uses all those that
        # `take_own_cards` has left it, as in the other commands.
        jax.distributed.initialize(
            self.coordinator, self.hosts, self.rank, cluster_detection_method="deactivate"
        )
        yield
        jax.distributed.shutdown()
