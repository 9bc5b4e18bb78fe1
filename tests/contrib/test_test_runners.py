"""What a site's own tests may do to the database without meeting us."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from django.db import OperationalError
from django.test import Client, TestCase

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


class TestAfterClassData(TestCase):
    @pytest.fixture(autouse=True)
    def _start_clean(self):
        """In place of this suite's own, which a site does not have."""

    @classmethod
    def setUpTestData(cls):
        make_policy("p", "1/min", routes=["/admin/login"], per=["ip"])
        Client().get("/admin/login/")

    def test_the_first_test_starts_with_empty_counts_too(self):
        assert [self.client.get("/admin/login/").status_code for _ in range(2)] == [200, 429]
