"""Aggregates many ranges of sorted events in linear time."""

from functools import cache

from featurectl.compiler.aggregates.contract import State
from featurectl.kernels.columns import Bytes, Ints
from featurectl.kernels.events import KNOWN, SKIP
from featurectl.kernels.jit import Kernel, compile_kernel, load, store


@cache
def sweeper(state: State) -> Kernel:
    """Writes the state of events `starts[r]` up to `stops[r]` to `out[r * stride]`. Neither bound may go back.

    This is the two-stack algorithm. The ranges that overlap a pivot are each a part before it, which one backward
    pass gives for all of them, and a part after it, from one forward pass. No event is read more than twice, and
    nothing is ever subtracted, so a large value that has left the window leaves no trace.
    """
    lift, merge, empty = state.lift, state.merge, state.empty
    like = (0.0,) if state.takes_floats else (0,)

    def sweep(
        values: Ints, marks: Bytes, times: Ints, starts: Ints, stops: Ints, out: Ints, stride: int, given: int
    ) -> None:
        first = 0
        while first < len(starts):
            pivot = stops[first]
            end = first + 1
            while end < len(starts) and starts[end] < pivot:
                end += 1

            before, event = empty, pivot
            for r in range(end - 1, first - 1, -1):
                while event > starts[r]:
                    event -= 1
                    if marks[event] != SKIP:
                        one = lift(load(values, event, like)[0], marks[event] == KNOWN, times[event], given)
                        before = merge(one, before)
                store(out, r * stride, before)

            after, event = empty, pivot
            for r in range(first + 1, end):
                while event < stops[r]:
                    if marks[event] != SKIP:
                        one = lift(load(values, event, like)[0], marks[event] == KNOWN, times[event], given)
                        after = merge(after, one)
                    event += 1
                store(out, r * stride, merge(load(out, r * stride, empty), after))
            first = end

    return compile_kernel(sweep, "int[] byte[] int[] int[] int[] int[]! int int", lift, merge)
