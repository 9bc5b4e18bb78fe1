"""A slot settles in the store that took it."""

import pytest

from ratelimits import charge, hold, peek, stores
from ratelimits.stores.sqlite import LocalStore
from tests.helpers import make_policy
from tests.servers import free_port, wait_until
from tests.stores.kit import open_store

pytestmark = pytest.mark.django_db


@pytest.fixture
def guarded(redis_server):
    make_policy("exports", "1 at once", per=[])
    make_policy("other", "9/min", per=[])
    peek("exports", key=())
    stores.use_store(guarded := stores.guard(open_store(redis_server.cache), stores.guard(LocalStore(None))))
    yield guarded
    stores.use_store(None)


def test_a_slot_released_during_an_outage_is_free_when_redis_returns(redis_server, guarded):
    with hold("exports", key=()):
        redis_server.client.replicaof("127.0.0.1", free_port())
        charge("other", key=())
        assert guarded.down_since
    redis_server.client.replicaof("NO", "ONE")
    wait_until(lambda: not guarded.down_since)
    assert peek("exports", key=()).remaining == 1


def test_a_slot_taken_during_an_outage_goes_back_to_the_local_store(redis_server, guarded):
    redis_server.stop()
    with hold("exports", key=()):
        redis_server.start()
        wait_until(lambda: not guarded.down_since)
    redis_server.stop()
    assert peek("exports", key=()).remaining == 1
