"""The ways in which a slot can cease to fit its log, so that only a new snapshot is sure to miss nothing."""

from featurectl.sync.postgres import server
from featurectl.sync.postgres.ownership import has_moved
from featurectl.sync.postgres.place import Place
from featurectl.sync.postgres.session import Connection
from featurectl.sync.postgres.slots import drop_statement, find_slot


def loss_of(connection: Connection, name: str, place: Place) -> str:
    """Returns why the slot of this name cannot take a log on from that place, or nothing if it can."""
    if place.database != server.identity_of(connection):
        return (
            "this is another database than the one that was synced before. If that one is on another server, and no "
            f"copy of this project reads it, run {drop_statement(place.slot)} there"
        )
    if place.slot != name:
        if has_moved(place) or not find_slot(connection, place.slot):
            return "the project has been moved or copied"
        return (
            f"the replication slot {place.slot} belongs to the project at {place.host}:{place.home}, of which this is "
            f"a copy. If that one no longer syncs, run {drop_statement(place.slot)}"
        )
    slot = find_slot(connection, name)
    if slot is None or slot.database != connection.info.dbname:
        return "its replication slot is gone, as after a failover or a restore"
    if slot.is_lost:
        return "the server has given up its replication slot, which held more WAL than `max_slot_wal_keep_size`"
    if slot.confirmed > place.lsn:
        return (
            "its replication slot is ahead of the log: the project has been restored from a backup, a snapshot was cut "
            "short, or a copy of the project on another machine, at the same path, is reading the slot too"
        )
    if place.lsn > server.now(connection).lsn:
        return "the server is behind the log, as after a restore"
    return ""
