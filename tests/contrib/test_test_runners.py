"""What a site's own tests may do to the database without meeting us."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from django.db import OperationalError

from tests.helpers import make_policy


@pytest.mark.parametrize("error", [OperationalError, Exception])
@pytest.mark.parametrize("path", ["/plain", "/scope"])
def test_a_mocked_connection_that_raises(site, client, caplog, error, path):
    with mock.patch("django.db.backends.base.base.BaseDatabaseWrapper.ensure_connection", side_effect=error):
        assert client.get(path).status_code == 200
    assert not caplog.records


def test_another_thread_meets_the_tests_uncommitted_policy(site, db, client):
    make_policy("p", "1/min", routes=["/plain"], per=["ip"])
    assert client.get("/plain").status_code == 200
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(client.get, "/plain").result().status_code == 429
