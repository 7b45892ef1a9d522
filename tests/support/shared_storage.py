"""An S3 server and a Redis Cluster, on free loopback ports. Each demands a password."""

import json
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis
from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

from featurectl.devstack.ports import free_ports
from harness.services import HOST, PASSWORD, certificate, program, running, succeeds, wait_until


class S3:
    def __init__(self, port):
        self.options = {
            "s3.endpoint": f"http://{HOST}:{port}",
            "s3.access-key-id": "owner",
            "s3.secret-access-key": PASSWORD,
        }
        self.files = S3FileSystem(
            endpoint_override=self.options["s3.endpoint"],
            access_key="owner",
            secret_key=PASSWORD,
            region="us-east-1",
            allow_bucket_creation=True,
            retry_strategy=AwsStandardS3RetryStrategy(1),
        )

    def wait(self):
        def write():
            self.files.create_dir("lake")
            with self.files.open_output_stream("lake/ready") as file:
                file.write(b"1")

        wait_until(lambda: succeeds(write, OSError), "the S3 server", 120)
        return self


@contextmanager
def s3_server():
    """SeaweedFS, which takes a while to start. Once `wait` returns, it has the bucket `lake`."""
    parts = ("master", "volume", "filer", "s3")
    ports = free_ports([f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")], {})
    credentials = [{"accessKey": "owner", "secretKey": PASSWORD}]
    with tempfile.TemporaryDirectory() as folder:
        identity = {"name": "owner", "credentials": credentials, "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 40,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        with running([program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())], cwd=folder):
            yield S3(ports["s3.port"])


class Cluster:
    def __init__(self, ports, authority):
        self.ports = ports
        self.urls = [f"rediss://:{PASSWORD}@{HOST}:{port}?ssl_ca_certs={authority}" for port in ports]
        self.url, self.shards = self.urls[0], [redis.Redis.from_url(url) for url in self.urls]

    def ask(self, shard, *command):
        return self.shards[shard].execute_command(*command)

    def flush(self):
        for shard in self.shards:
            shard.flushall()

    def filled_slots(self, shard):
        return sorted({redis.crc.key_slot(key) for key in self.shards[shard].scan_iter(count=10_000)})

    def _agree(self):
        """On each shard's epoch, and no two share one. Or gossip could undo the next migration."""
        views = [[line.split() for line in self.ask(n, "CLUSTER", "NODES").splitlines()] for n in range(3)]
        epochs = {(node[0], node[6], *node[8:]) for view in views for node in view}
        return len(epochs) == len({epoch for _, epoch, *_ in epochs}) == 3

    def migrate(self, slot, source, target, batch=1):
        """Yields after each step, so that the caller can work while the slot is in that state."""
        wait_until(self._agree, "the shards to agree")
        names = [self.ask(shard, "CLUSTER", "MYID") for shard in range(len(self.shards))]
        self.ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", names[source])
        self.ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", names[target])
        yield
        while keys := self.ask(source, "CLUSTER", "GETKEYSINSLOT", slot, batch):
            self.ask(source, "MIGRATE", HOST, self.ports[target], "", 0, 5_000, "AUTH", PASSWORD, "KEYS", *keys)
            yield
        for shard in dict.fromkeys((target, source, *range(len(self.shards)))):
            self.ask(shard, "CLUSTER", "SETSLOT", slot, "NODE", names[target])
        yield


@contextmanager
def redis_cluster():
    """Three shards, which speak TLS alone. `DEBUG RELOAD NOSAVE` takes one back to its last `SAVE`."""
    ports = list(free_ports(list("abcdef"), {}).values())
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        public, private = certificate(Path(folder))
        for port, bus in zip(ports[:3], ports[3:], strict=True):
            options = {
                "bind": HOST,
                "port": 0,
                "save": "",
                "dir": folder,
                "dbfilename": f"{port}.rdb",
                "enable-debug-command": "local",
                "requirepass": PASSWORD,
                "cluster-enabled": "yes",
                "cluster-port": bus,
                "cluster-config-file": f"{port}.conf",
                "tls-port": port,
                "tls-cluster": "yes",
                "tls-auth-clients": "no",
                "tls-cert-file": public,
                "tls-key-file": private,
                "tls-ca-cert-file": public,
            }
            arguments = [part for name, value in options.items() for part in (f"--{name}", value)]
            processes.enter_context(running([program("redis-server"), *arguments]))
        cluster = Cluster(ports[:3], public)
        wait_until(lambda: all(succeeds(shard.ping, redis.RedisError) for shard in cluster.shards), "the shards")
        for shard in range(3):
            cluster.ask(shard, "CLUSTER", "ADDSLOTSRANGE", 16_384 * shard // 3, 16_384 * (shard + 1) // 3 - 1)
            cluster.ask(shard, "CLUSTER", "SET-CONFIG-EPOCH", shard + 1)
        for shard in (1, 2):
            cluster.ask(0, "CLUSTER", "MEET", HOST, ports[shard], ports[3 + shard])
        wait_until(lambda: all(b"state:ok" in cluster.ask(n, "CLUSTER", "INFO") for n in range(3)), "the cluster")
        yield cluster
