"""Seeded scenarios in which rows change: updates, deletes, returns, moved keys, moved times and shuffled delivery."""

import pyarrow as pa

from tests.support import oracle
from tests.support.oracle import micros
from tests.support.scenarios import SCHEMA, WINDOWS, Scenario

KEY = ("r", "q")
_TIME = SCHEMA.field("t").type
_VALUES = ("x", "n", "s", "b", "e")
_SOURCE = """
entity one { k: string }
entity other { j: int }
source events from kafka "events" {
  r: string @key  q: int @key  k: string  j: int  x: float  n: int  s: string  b: bool  e: vector(2)
  t: timestamp @time  c: timestamp @changed  gone: bool @deleted  a: timestamp ARRIVED
}
"""


class VersionScenario(Scenario):
    """Its `events` are versions, in the order of their delivery.

    With `arrivals`, the column `a` is `@arrived`, and a request sees only the versions that had arrived.
    """

    schema = pa.schema(
        [("r", pa.string()), ("q", pa.int64()), *SCHEMA.remove(0), ("c", _TIME), ("gone", pa.bool_()), ("a", _TIME)]
    )

    def __init__(self, seed, origin=None, events=200, arrivals=False):
        super().__init__(seed, origin, events=0)
        self.arrivals = arrivals
        self.source = _SOURCE.replace("ARRIVED", "@arrived" if arrivals else "")
        history = []
        while len(history) < events:
            history += self._life(len(history), history)
        self.events = self._delivered(history)

    def _life(self, number, others):
        """The versions of one row, in the order in which they happened."""
        pick = self.random.choice
        row = self._event() | {"r": pick(["r", "1:r", "é'"]), "q": number, "gone": pick([None, False])}
        del row["id"]
        row["c"] = pick([None, row["t"], row["t"] + 1, self.time()])
        if others and self.random.random() < 0.3:  # Another row has its time, and perhaps changed when it did.
            twin = pick([other for other in others if other["t"] is not None])
            row |= {name: twin[name] for name in pick([("t", "k", "j"), ("t", "c", "k", "j")])}
        versions = [row]
        for _ in range(pick([0, 1, 2, 2, 3, 6])):
            before = oracle.changed(versions[-1])
            later = max(before, pick([before, before + 1, self.time(), self.time(), self.time()]))
            fresh = self._event()
            changes = pick([_VALUES, _VALUES, ("x",), ("k", "j"), ("t",), ("t", "k", *_VALUES), ()])
            row = row | {name: fresh[name] for name in changes} | {"c": later}
            if self.random.random() < 0.25:
                bare = dict.fromkeys(row) | {name: row[name] for name in (*KEY, "c")}
                versions.append(pick([row, bare]) | {"gone": True})
            else:
                versions.append(row)
        return versions

    def _delivered(self, history):
        """The versions shuffled, some of them twice, and each with a time of arrival."""
        versions = [*history, *self.random.sample(history, len(history) // 10)]
        self.random.shuffle(versions)
        delays = [0, 0, 1, micros("3s"), micros("2h"), micros("3d")]
        return [version | {"a": _last_time(version) + self.random.choice(delays)} for version in versions]

    def newest(self, events=None):
        """The latest time in these versions, or in all. A lookup must be later."""
        events = self.events if events is None else events
        return max(event["a"] if self.arrivals else _last_time(event) for event in events)

    def _request_time(self):
        pick = self.random.choice
        version = pick(self.events)
        window = pick([None, None, pick(WINDOWS)[0]]) or "0s"
        time = pick([_last_time(version), oracle.changed(version), version["a"]])
        return time + micros(window) + pick([0, 0, 1, -1])

    def visible(self, events, time):
        known = [event for event in events if not self.arrivals or event["a"] < time]
        return oracle.rows_at(known, KEY, time)


def _last_time(version):
    return max(version[name] for name in "tc" if version[name] is not None)
