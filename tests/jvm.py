"""A real Kafka broker and a real Flink, fetched once into the user's cache."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from filelock import FileLock

from tests.services import free_port, wait_until

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "featurectl"
KAFKA, FLINK, CONNECTOR = "4.1.2", "2.2.1", "5.0.0-2.2"
# PyFlink's other dependencies are for running Python inside Flink, and clash with featurectl's own.
PYFLINK_NEEDS = ["py4j==0.10.9.7", "cloudpickle", "python-dateutil", "pytz", "ruamel.yaml", "six", "typing-extensions"]


def check(*command, **options):
    if shutil.which(str(command[0])) is None:
        raise RuntimeError(f"{command[0]} is not installed: the Flink tests need a JDK (17 or later) and Maven")
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, re.sub(r"\n\s+at .*", "", result.stdout + result.stderr)[-8_000:]


def cached(name, fill):
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / "complete").touch()
    return folder


def fetch_kafka(folder):
    (folder / "pom.xml").write_text(
        "<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>kafka</artifactId>"
        "<version>1</version><dependencies><dependency><groupId>org.apache.kafka</groupId>"
        f"<artifactId>kafka_2.13</artifactId><version>{KAFKA}</version></dependency></dependencies></project>"
    )
    check("mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=lib", cwd=folder)


def fetch_flink(folder):
    check(sys.executable, "-m", "venv", folder / "env")
    packages = [f"apache-flink=={FLINK}", f"apache-flink-libraries=={FLINK}", *PYFLINK_NEEDS]
    check(folder / "env/bin/python", "-m", "pip", "install", "--quiet", "--no-deps", *packages)
    artifact = f"org.apache.flink:flink-sql-connector-kafka:{CONNECTOR}"
    check("mvn", "-q", "-B", "dependency:copy", f"-Dartifact={artifact}", "-DoutputDirectory=.", cwd=folder)


@contextmanager
def kafka_broker():
    """Yields its bootstrap address."""
    java = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp", f"{cached(f'kafka-{KAFKA}', fetch_kafka)}/lib/*"]
    address, controller = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "listeners": f"PLAINTEXT://{address},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": f"{folder}/data",
            "num.partitions": 3,
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
        }
        config = Path(folder, "server.properties")
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        check(*java, "kafka.tools.StorageTool", "format", "-t", uuid.uuid4().hex[:22], "-c", config)
        process = subprocess.Popen([*java, "kafka.Kafka", config], stdout=subprocess.DEVNULL)
        try:
            wait_until(lambda: has_broker(address), "Kafka to start", 120)
            yield address
        finally:
            process.kill()
            process.wait()


def has_broker(address):
    admin = AdminClient({"bootstrap.servers": address, "log_level": 0})
    try:
        return bool(admin.list_topics(timeout=1).brokers)
    except KafkaException:
        return False


def run_flink_job(program, settings, folder):
    """Runs a generated program to its end, on a Flink cluster inside its own JVM."""
    home = cached(f"flink-{FLINK}-{CONNECTOR}-py{sys.version_info.minor}", fetch_flink)
    [libraries] = home.glob("env/lib/*/site-packages/pyflink/lib")
    source = resources.files("featurectl.streaming.flink").joinpath("Functions.java")
    check("javac", "-proc:none", "-cp", f"{libraries}/*", "-d", folder / "classes", source)
    check("jar", "cf", folder / "functions.jar", "-C", folder / "classes", ".")
    flink = {
        "pipeline.jars": ";".join(jar.as_uri() for jar in (*home.glob("*.jar"), folder / "functions.jar")),
        "parallelism.default": "2",
        "restart-strategy.type": "none",
        "execution.checkpointing.interval": "1s",
        **dict.fromkeys(("rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"), "127.0.0.1"),
    }
    (folder / "job.py").write_text(program, encoding="utf-8")
    (folder / "settings.json").write_text(json.dumps({**settings, "flink": flink | settings.get("flink", {})}))
    environment = {**os.environ, "JVM_ARGS": "-XX:TieredStopAtLevel=1", "FLINK_LOG_DIR": str(folder)}
    check(home / "env/bin/python", "job.py", "settings.json", cwd=folder, env=environment, timeout=600)
