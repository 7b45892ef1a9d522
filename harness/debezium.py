"""Runs the real Debezium, embedded, from a PostgreSQL database into Kafka. It is fetched once into the user's cache."""

import signal
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from featurectl.devstack.toolchain import maven_classpath
from harness.services import running

VERSION = "3.7.1.Final"
_NEEDS = [
    ("io.debezium", "debezium-embedded", VERSION),
    ("io.debezium", "debezium-connector-postgres", VERSION),
    ("org.slf4j", "slf4j-simple", "1.7.36"),
]


@contextmanager
def debezium(folder, database_url, kafka_servers, prefix, settings=None):
    """Sends each table's changes to the topic `PREFIX.SCHEMA.TABLE`, until the block ends and it is killed.

    How far it has got is kept in `folder/offsets`. `settings` are laid over the few that it needs.
    """
    url = urlsplit(database_url)
    database = url.path.removeprefix("/")
    needed = {
        "name": prefix,
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage.file.filename": folder / "offsets",
        "database.hostname": url.hostname,
        "database.port": url.port,
        "database.user": url.username,
        "database.password": url.password,
        "database.dbname": database,
        "plugin.name": "pgoutput",
        "slot.name": database,
        "topic.prefix": prefix,
    }
    properties = folder / "debezium.properties"
    properties.write_text("".join(f"{name}={value}\n" for name, value in (needed | (settings or {})).items()))
    classpath = maven_classpath(f"Debezium {VERSION}", f"debezium-{VERSION}", _NEEDS, print)
    launcher = Path(__file__).with_name("Debezium.java")
    command = ["java", "-Xmx256m", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classpath, launcher]
    with running([*command, properties, kafka_servers], signal.SIGKILL) as process:
        yield process
