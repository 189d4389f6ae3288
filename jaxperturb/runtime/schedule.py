"""How images and their noise samples are shared out among a device's lanes."""

from itertools import pairwise
from typing import NamedTuple

from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.chunks import powers_of_two
from jaxperturb.runtime.devices import Capacity


class Schedule(NamedTuple):
    """The network sees `chunk` images at a time, with `group` of their `samples` samples each."""

    chunk: int
    group: int
    samples: int
    capacity: Capacity

    def waves(self, count: int) -> list[range]:
        """The first images of the chunks that run side by side."""
        starts, lanes = range(0, count, self.chunk), self.capacity.lanes
        return [starts[first : first + lanes] for first in range(0, len(starts), lanes)]

    def shares(self, chunks: int) -> list[tuple[int, int]]:
        """Each lane's range of samples, where `chunks` chunks have all the lanes to themselves."""
        groups = ceil_div(self.samples, self.group)
        per_lane = ceil_div(groups, self.capacity.lanes // chunks) * self.group
        return list(pairwise([*range(0, self.samples, per_lane), self.samples]))

    def cost(self, count: int) -> float:
        """The time for one step of `count` images, in passes of one image through the network."""
        overhead, lanes = self.capacity.overhead, self.capacity.lanes

        def wave(chunks: int) -> float:
            shares = self.shares(chunks)
            passes = ceil_div(shares[0][1], self.group) * (self.chunk * self.group + overhead)
            return passes + overhead * (len(shares) > 1)  # sharing lanes meet after every step

        full, rest = divmod(ceil_div(count, self.chunk), lanes)
        return full * wave(lanes) + (wave(rest) if rest else 0)


def plan(count: int, samples: int, capacity: Capacity, chunk_size: int | None = None) -> Schedule:
    """The quickest schedule. Chunks are powers of two, so few programs are ever compiled."""
    capacity.check_chunk(chunk_size or 1)
    options = [
        Schedule(chunk, group, samples, capacity)
        for chunk in ([chunk_size] if chunk_size else powers_of_two(capacity.batch))
        for group in range(1, max(1, min(samples, capacity.batch // chunk)) + 1)
    ]
    return min(options, key=lambda schedule: schedule.cost(count))
