"""The same site's tests for pytest alone."""

import pytest


def test_without_the_database(client):
    assert [client.get("/contact/").status_code for _ in range(5)] == [200] * 5


@pytest.mark.parametrize("round", range(4))
def test_with_it(db, client, django_assert_num_queries, round):
    with django_assert_num_queries(0):
        assert [client.get("/contact/").status_code for _ in range(3)] == [200] * 3
