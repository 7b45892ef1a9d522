"""`push` while a source is streaming. An event that reached the log behind Flink's back would be masked for good."""

import uuid
from typing import Any

from featurectl.compiler.plan import Plan, Source
from featurectl.errors import StoreError
from featurectl.offline import intake
from featurectl.streaming.kafka.cluster import TIMEOUT, send
from featurectl.streaming.messages.events import as_text, push_messages
from featurectl.streaming.stream import Stream


def push(stream: Stream, plan: Plan, source: Source, events: Any) -> intake.Ingested:
    """All or nothing: as one message, or else as one transaction."""
    table, warnings = intake.checked(plan, source, events)
    for row, problem in as_text(table)[1].items():
        raise intake.refused(source, row, problem)
    names = stream.names.of_source(source)
    messages = [message | {"topic": names.pushes} for message in push_messages(table)]
    try:
        with stream.kafka.failures():
            if len(messages) > 1:
                producer = stream.kafka.transactional_producer(f"{names.pushes}.{uuid.uuid4()}", 5 * TIMEOUT)
                producer.begin_transaction()
                send(producer, messages)
                producer.commit_transaction(3 * TIMEOUT)
            else:
                send(stream.producer, messages)
    except StoreError as error:
        hint = f"{error.hint}. Pushing again is safe for events that have an @id"
        raise StoreError(f"the push was not confirmed, and may not have been stored: {error.message}", hint) from None
    return intake.Ingested(source.name, table.num_rows, warnings=warnings)
