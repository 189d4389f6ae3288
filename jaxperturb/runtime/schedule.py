"""The chunk planner: how images, and the samples of each image, are divided among the lanes."""

from itertools import pairwise
from typing import NamedTuple

from jaxperturb.ops.backend import is_gpu
from jaxperturb.ops.windows import ceil_div
from jaxperturb.runtime.devices import Capacity, power_of_two_within

# A GPU's middle size of chunk is this many times smaller than its largest.
NARROWING = 8


class Schedule(NamedTuple):
    """How a batch goes through the network.

    Attributes:
        chunk: The images in one compiled call.
        group: How many samples of each image are in the network at a time.
        samples: The samples of each image in all, such as noise draws or occluded copies.
        capacity: The lanes that the schedule was planned for.
    """

    chunk: int
    group: int
    samples: int
    capacity: Capacity

    def sample_ranges(self, chunks: int) -> list[tuple[int, int]]:
        """Divide one chunk's samples among the lanes that `chunks` chunks would leave idle."""
        groups = ceil_div(self.samples, self.group)
        per_lane = ceil_div(groups, self.capacity.lanes // chunks) * self.group
        return list(pairwise([*range(0, self.samples, per_lane), self.samples]))

    def cost(self, count: int) -> float:
        """Estimate the time for one step of `count` images, in passes of a single image."""
        full_waves, last_chunks = divmod(ceil_div(count, self.chunk), self.capacity.lanes)
        cost = full_waves * self._wave_cost(self.capacity.lanes)
        return cost + self._wave_cost(last_chunks) if last_chunks else cost

    def _wave_cost(self, chunks: int) -> float:
        ranges, overhead = self.sample_ranges(chunks), self.capacity.overhead
        _, samples_per_lane = ranges[0]
        cost = ceil_div(samples_per_lane, self.group) * (self.chunk * self.group + overhead)
        # Lanes that work on one image must meet after every step, which is one more call.
        return cost + overhead if len(ranges) > 1 else cost


def _chunk_sizes(samples: int, capacity: Capacity) -> list[int]:
    """Any power of two on a CPU. A GPU gets three sizes, as it tunes its kernels anew for each."""
    if not is_gpu(capacity.device):
        return [2**exponent for exponent in range(capacity.batch.bit_length())]
    largest = power_of_two_within(capacity.batch / samples, capacity.batch)
    return sorted({1, ceil_div(largest, NARROWING), largest})


def plan(count: int, samples: int, capacity: Capacity, chunk_size: int | None = None) -> Schedule:
    """Choose the quickest schedule for `count` images with `samples` samples each."""
    capacity.check_chunk(chunk_size or 1)
    candidates = [
        Schedule(chunk, group, samples, capacity)
        for chunk in ([chunk_size] if chunk_size else _chunk_sizes(samples, capacity))
        for group in range(1, max(1, min(samples, capacity.batch // chunk)) + 1)
    ]
    return min(candidates, key=lambda schedule: schedule.cost(count))
