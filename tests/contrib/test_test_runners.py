"""What a site's own tests may do to the database without meeting us."""

from unittest import mock

import pytest
from django.db import OperationalError


@pytest.mark.parametrize("error", [OperationalError, Exception])
@pytest.mark.parametrize("path", ["/plain", "/scope"])
def test_a_mocked_connection_that_raises(site, client, caplog, error, path):
    with mock.patch("django.db.backends.base.base.BaseDatabaseWrapper.ensure_connection", side_effect=error):
        assert client.get(path).status_code == 200
    assert not caplog.records
