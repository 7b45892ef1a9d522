"""Each target passes on its seeds, on the inputs that have shown a fault, and on a few seeded changes to them."""

import pytest

from tests.fuzz.targets import TARGETS, cases


@pytest.mark.parametrize("name", TARGETS)
def test_target(name, tmp_path):
    target = TARGETS[name](tmp_path)
    changed = [target.mutate(target.seeds[seed % len(target.seeds)], seed) for seed in range(30)]
    assert set(changed) - set(target.seeds)
    for data in (*target.seeds, *(path.read_bytes() for path in cases(name)), *changed):
        target(data)
    target.close()
