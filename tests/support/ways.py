"""The ways that a Redis fails. Each is a context in which the failure lasts."""

from contextlib import contextmanager

from tests.servers import free_port


@contextmanager
def _between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


def stopped(server):
    """It comes back empty."""
    return _between(server.stop, server.start)


def frozen(server):
    return _between(server.freeze, server.thaw)


def out_of_memory(server):
    return _between(lambda: server.client.config_set("maxmemory", 1), lambda: server.client.config_set("maxmemory", 0))


def made_a_replica(server):
    client = server.client
    return _between(lambda: client.replicaof("127.0.0.1", free_port()), lambda: client.replicaof("NO", "ONE"))


def password_changed(server):
    def change():
        server.client.config_set("requirepass", "another")
        server.client.client_kill_filter(_type="normal")

    return _between(change, lambda: server.client.config_set("requirepass", ""))


WAYS = [stopped, frozen, out_of_memory, made_a_replica, password_changed]
