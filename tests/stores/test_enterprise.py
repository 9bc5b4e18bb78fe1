"""Redis Enterprise's own clustering, which looks like one server but runs no script across hash slots."""

import asyncio
import socket

import hiredis
import pytest
from redis.crc import key_slot

from ratelimits.stores import has_outage
from tests.helpers import make_policy, statuses
from tests.support.commands import run
from tests.support.stores import decide, new_key, open_store, order
from tests.topologies import Relay


class EnterpriseProxy(Relay):
    """A mock. It passes on every command but a script whose keys are in several hash slots."""

    error, refusals = b"CROSSSLOT", 0

    def finish_request(self, client, address):
        with socket.create_connection(self.target) as server:
            while request := read_message(client):
                data, (name, *arguments) = request
                keys = arguments[2 : 2 + int(arguments[1])] if name in (b"EVAL", b"EVALSHA") else []
                if len(set(map(key_slot, keys))) > 1:
                    self.refusals += 1
                    client.sendall(b"-%b Keys in request don't hash to the same slot\r\n" % self.error)
                else:
                    server.sendall(data)
                    client.sendall(read_message(server)[0])


def read_message(source):
    """Its bytes and its value, or None at the end."""
    reader, data = hiredis.Reader(), b""
    while chunk := source.recv(65536):
        data += chunk
        reader.feed(chunk)
        if (value := reader.gets()) is not False:
            return data, value
    return None


@pytest.fixture
def proxy(redis_server):
    with EnterpriseProxy(redis_server) as running:
        yield running


@pytest.mark.parametrize("error", [b"CROSSSLOT", b"ERR CROSSSLOT"])
def test_after_one_refusal_calls_are_split_and_each_budget_is_charged_once(proxy, error):
    proxy.error = error
    store = open_store(proxy.cache)
    entries = [(new_key(), order("9/hour", policy=number)) for number in range(3)]
    for left in (8, 7):
        assert [seen.left for seen in asyncio.run(decide(store, entries, aio=True))] == [left] * 3
    assert proxy.refusals == 1


def test_policies_with_different_keys_hold_with_no_outage(proxy, count_in, db, client):
    count_in(proxy)
    make_policy("everyone", "9/min", "99/day", routes="/**", per=[], on_outage="refuse")
    make_policy("address", "2/min", "9/day", routes="/**", per="ip", ban="1h", on_outage="refuse")
    assert statuses(lambda: client.get("/nowhere"), 3) == [404, 404, 429]
    assert not has_outage()


def test_status_tells_before_any_request(proxy, count_in, db):
    count_in(proxy)
    assert "may still count" in run("status")
