"""The generated PyFlink programs, on a real Flink and a real Kafka, give the tiles that the local engine gives."""

import ast
import json
import uuid
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from featurectl.compiler.binder import compile_files
from featurectl.compiler.functions import FUNCTIONS
from featurectl.compiler.layout import layout_of
from featurectl.compiler.times import to_micros
from featurectl.compiler.types import FLOAT
from featurectl.dsl.diagnostics import File
from featurectl.kernels.columns import LENGTH_BITS
from featurectl.kernels.fold import TileReader
from featurectl.kernels.tiles import Tiles
from featurectl.streaming.flink import expressions
from featurectl.streaming.flink.program import flink_program
from featurectl.streaming.flink.tiles import slot_name
from tests import conformance, oracle, scenarios
from tests.conftest import definitions
from tests.jvm import kafka_broker, run_flink_job

PARTITIONS = 3


@pytest.fixture(scope="module")
def kafka():
    with kafka_broker() as address:
        yield address


def run_view(kafka, folder, plan, events, seeds=(), **flink):
    """Sends events, spread over partitions, and seed tiles through view `v`'s job. Returns each tile's fullest copy."""
    topics = {role: f"{role}-{uuid.uuid4()}" for role in ("events", "seeds", "tiles")}
    client = {"bootstrap.servers": kafka, "log_level": 0}
    admin, producer = AdminClient(client), Producer(client)
    for created in admin.create_topics([NewTopic(topic, PARTITIONS) for topic in topics.values()]).values():
        created.result()
    for role, messages in (("events", events), ("seeds", seeds)):
        for number, message in enumerate(messages):
            producer.produce(topics[role], json.dumps(message), partition=number % PARTITIONS)
    assert producer.flush(30) == 0

    settings = {role: {"topic": topic, "properties.bootstrap.servers": kafka} for role, topic in topics.items()}
    for role in ("events", "seeds"):
        settings[role] |= {"scan.startup.mode": "earliest-offset", "scan.bounded.mode": "latest-offset"}
    folder.mkdir()
    run_flink_job(flink_program(plan, plan.view("v")), {**settings, "generation": "it's", "flink": flink}, folder)

    consumer = Consumer({**client, "group.id": "test", "enable.partition.eof": True})
    consumer.assign([TopicPartition(topics["tiles"], partition, 0) for partition in range(PARTITIONS)])
    copies, ended = [], 0
    while ended < PARTITIONS:
        message = consumer.poll(30)
        if message.error():
            assert message.error().code() == KafkaError._PARTITION_EOF
            ended += 1
        else:
            tile = json.loads(message.value())
            copies.append(((message.key(), tile["series"]), tile))
    consumer.close()
    assert {(tile["format"], tile["generation"]) for _, tile in copies} == {(1, "it's")}
    return list(dict(sorted(copies, key=lambda copy: copy[1]["events"])).values())


def read_tiles(view, messages, time):
    """The view's features at `time`, from one key's tile messages, through the lookup's own kernels."""
    layout, slots, heap, first, count = layout_of(view), [], bytearray(), [], []

    def slot(part, index, value):
        empty, type_ = part.state.empty[index], part.argument and part.argument.type
        if index != part.state.value_slot or not value:
            return int(np.array(type(empty)(value) if value not in (None, "") else empty).view(np.int64))
        if not type_.is_blob:
            return int(np.array(float(value) if type_ == FLOAT else int(value)).view(np.int64))
        data = np.array(json.loads(value), np.float32).tobytes() if type_.size else value.encode()
        heap.extend(data)
        return (len(heap) - len(data)) << LENGTH_BITS | len(data)

    for number, series in enumerate(layout.series):
        tiles = sorted((tile for tile in messages if tile["series"] == number), key=lambda tile: tile["tile_start"])
        first.append([len(slots)])
        count.append([len(tiles)])
        for tile in tiles:
            slots += [tile["tile_start"], tile["events"]]
            for part in series.parts:
                names = [slot_name(number, part.offset + index) for index in range(len(part.state.empty))]
                slots += [slot(part, index, tile.get(name)) for index, name in enumerate(names)]
    tiles = Tiles(np.array(slots, np.int64), np.array(first), np.array(count), None, np.frombuffer(heap, np.uint8))
    columns = TileReader(layout, view.features).read(tiles, np.zeros(1, np.int64), time)
    return [
        (column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column)[0].as_py() for column in columns
    ]


def test_every_function_has_a_spelling():
    assert expressions.FUNCTIONS.keys() | {"now"} == FUNCTIONS.keys()


def test_the_conformance_suite(kafka, tmp_path):
    odd, text = 'a"""\\ $view \'; --', '"""\\ \' $generation\n\r\0'
    declared = " ".join(f"{name}: {type_}" for name, (type_, _) in conformance.COLUMNS.items())
    source = f"entity key {{ k: string }} source events {{ k: string  t: timestamp @time  `{odd}`: int {declared} }}"
    features = [f"e{index} = last({text})" for index, (text, _) in enumerate(conformance.EXPRESSIONS)]
    features += [f"named = last(`{odd}`)", f"quoted = last({json.dumps(text)})"]
    plan = compile_files([File("f.feat", definitions("\n".join(features), source))])
    [row] = oracle.logged([{**conformance.ROW, odd: 5, "k": "a", "t": 0, "__position": 0}])
    event = {name: to_micros(value) if isinstance(value, datetime) else value for name, value in row.items()}

    *found, named, quoted = read_tiles(plan.view("v"), run_view(kafka, tmp_path / "job", plan, [event]), 1)
    assert conformance.mismatches(found) == []
    assert (named, quoted) == (5, text)
    imports = [
        node for node in ast.walk(ast.parse(flink_program(plan, plan.view("v")))) if isinstance(node, ast.ImportFrom)
    ]
    assert {node.module.partition(".")[0] for node in imports} == {"pyflink"}


def test_every_aggregate_agrees_with_the_oracle_from_seed_tiles_and_late_events(kafka, tmp_path):
    scenario = scenarios.Scenario("flink", origin=1, events=400)
    pick = scenario.random.choice
    windows = [(None, None), ("7s", "5s"), ("1d", None), ("30d", None)]
    features = [
        oracle.Feature(name, argument, pick(scenarios.CONDITIONS), window, None if name == "last" else step)
        for name, arguments in scenarios.ARGUMENTS.items()
        for argument in dict.fromkeys(arguments)
        for window, step in [pick(windows)]
    ]
    lines = "\n".join(f"f{index} = {feature.text}" for index, feature in enumerate(features))
    plan = compile_files([File("f.feat", f"{scenarios.SOURCE} view v from events by one, other {{ {lines} }}")])
    logged = oracle.logged({**event, "__position": position} for position, event in enumerate(scenario.events))
    scenario.random.shuffle(shuffled := list(logged))

    seeds = run_view(kafka, tmp_path / "first", plan, [event for event in shuffled if event["__position"] < 200])
    later = [event for event in shuffled if event["__position"] >= 200]
    tiles = run_view(kafka, tmp_path / "second", plan, later, seeds, **{"state.backend.type": "rocksdb"})

    keys = {(event["k"], event["j"]) for event in logged if None not in (event["k"], event["j"])}
    assert {(tile["k0"], tile["k1"]) for tile in tiles} == keys
    wrong = []
    for k, j in keys:
        own = [tile for tile in tiles if (tile["k0"], tile["k1"]) == (k, j)]
        newest = max(event["t"] for event in logged if (event["k"], event["j"]) == (k, j))
        assert max(tile["newest"] for tile in own) == newest
        for time in (newest + 1, newest + oracle.micros("20h")):
            for feature, value in zip(features, read_tiles(plan.view("v"), own, time), strict=True):
                expected, size = oracle.answer(feature, logged, {"k": k, "j": j}, time)
                wrong += [] if oracle.agrees(value, expected, size) else [(feature.text, k, j, value, expected)]
    assert wrong == []
