"""A slot settles in the store that took it."""

import pytest

from ratelimits import charge, hold, peek
from tests.helpers import make_policy
from tests.servers import free_port, wait_until

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def _policies(db, count_in, redis_server):
    make_policy("exports", "1 at once", per=[])
    make_policy("other", "9/min", per=[])
    count_in(redis_server)


def test_a_slot_released_during_an_outage_is_free_when_redis_returns(redis_server, caplog):
    with hold("exports", key=()):
        redis_server.client.replicaof("127.0.0.1", free_port())
        charge("other", key=())
        assert "has failed" in caplog.text
    redis_server.client.replicaof("NO", "ONE")
    wait_until(lambda: "is back" in caplog.text)
    assert peek("exports", key=()).remaining == 1


def test_a_slot_taken_during_an_outage_goes_back_to_the_local_store(redis_server, caplog):
    redis_server.stop()
    with hold("exports", key=()):
        redis_server.start()
        wait_until(lambda: "is back" in caplog.text)
    redis_server.stop()
    assert peek("exports", key=()).remaining == 1
