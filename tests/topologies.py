"""Redis as more than one plain server: a cluster, Sentinel, and a connection that breaks."""

import select
import socket
import socketserver
import struct
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

from redis.crc import key_slot

from tests.servers import Redis, free_port, wait_until


class Cluster(ExitStack):
    """Three primaries with a third of the hash slots each."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.members = folder, []

    def _join(self):
        bus = free_port()
        options = ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"nodes-{bus}.conf"]
        node = self.enter_context(Redis(self.folder, *options))
        node.id = node.client.execute_command("CLUSTER", "MYID").decode()
        node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", len(self.members) + 1)
        for other in self.members:
            other.client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        self.members.append(node)
        return node

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self.nodes = [self._join() for _ in range(3)]
            for number, node in enumerate(self.nodes):
                node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", number * 5462, min(number * 5462 + 5461, 16383))
            wait_until(self.is_healthy)
            on_failure.pop_all()
        self.url = self.nodes[0].url
        return self

    def is_healthy(self):
        return all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in self.nodes)

    def node_of(self, key):
        """The node that was given the key's slot at the start."""
        return self.nodes[key_slot(key.encode()) // 5462]

    def add_replica(self, primary):
        replica = self._join()
        wait_until(lambda: primary.id.encode() in replica.client.execute_command("CLUSTER", "NODES"))
        # One that takes over before it has heard who owns the hash slots gets none of them.
        wait_until(lambda: b"cluster_slots_assigned:16384" in replica.client.execute_command("CLUSTER", "INFO"))
        replica.client.execute_command("CLUSTER", "REPLICATE", primary.id)
        wait_until(lambda: is_in_step(replica))
        for node in self.nodes:
            wait_until(lambda node=node: b"slave" in node.client.execute_command("CLUSTER", "NODES"))
        return replica


def is_in_step(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


def sentinel_cache(ports, location="redis://main/0", **options):
    ours = {
        "CLIENT_CLASS": "django_redis.client.SentinelClient",
        "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
        "SENTINELS": [("127.0.0.1", port) for port in ports],
    }
    return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location, "OPTIONS": ours | options}


@contextmanager
def sentinel(folder):
    """A primary, its replica, and a Sentinel that promotes the replica after three seconds of silence.

    Sentinel pings once a second, so with less it may take a healthy primary for dead.
    """
    with Redis(folder) as primary, Redis(folder, "--replicaof", "127.0.0.1", primary.port) as replica:
        wait_until(lambda: is_in_step(replica))
        config = f"sentinel monitor main 127.0.0.1 {primary.port} 1\nsentinel down-after-milliseconds main 3000\n"
        with Redis(folder, "--sentinel", config=config + "sentinel failover-timeout main 6000\n") as watcher:
            wait_until(lambda: [r for r in watcher.client.sentinel_slaves("main") if r["master-link-status"] == "ok"])
            yield SimpleNamespace(primary=primary, replica=replica, cache=sentinel_cache([watcher.port]))


class Relay(socketserver.ThreadingTCPServer):
    """Stands before a Redis, and passes on each reply ``delay`` seconds late.

    While ``cutting`` is set, it passes on half of each script's reply and hangs up. With a ``pause``, the second
    half follows so many seconds later. Like a NAT, it resets a connection that is used after ``forgets_after``
    seconds of silence.
    """

    daemon_threads, request_queue_size, cutting, pause = True, 128, False, 0

    def __init__(self, server, delay=0, forgets_after=3600):
        super().__init__(("127.0.0.1", free_port()), None)
        self.target, self.delay = ("127.0.0.1", server.port), delay
        self.forgets_after = forgets_after
        self.cache = server.cache | {"LOCATION": f"redis://127.0.0.1:{self.server_address[1]}/0"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, address):
        with suppress(OSError), socket.create_connection(self.target) as server:
            command, used_at = b"", time.monotonic()
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                if time.monotonic() - used_at > self.forgets_after:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.close()
                    return
                used_at = time.monotonic()
                if source is client:
                    server.sendall(command := data)
                elif self.cutting and b"EVALSHA" in command:
                    client.sendall(data[: len(data) // 2])
                    if not self.pause:
                        return
                    time.sleep(self.pause)
                    client.sendall(data[len(data) // 2 :])
                else:
                    time.sleep(self.delay)
                    client.sendall(data)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
