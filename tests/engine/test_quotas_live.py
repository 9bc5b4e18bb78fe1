"""Several workers on PostgreSQL and Redis hold the record equal to what was served."""

import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from tests.servers import wait_until
from tests.sites import Site
from tests.support import metered_site

pytestmark = pytest.mark.live


@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_across_a_stall_a_top_up_and_a_billing_day(postgres, redis_server, tmp_path, server):
    database = postgres.create()
    site = Site(
        tmp_path,
        ROOT_URLCONF=metered_site.__name__,
        DATABASES={"default": database},
        CACHES={"default": redis_server.cache},
        RATELIMITS=metered_site.RATELIMITS | {"TIMEOUT": 1},
    )
    site.set_up("""
        make_policy("rate", "100000/min", routes="/ask", per="team")
        make_policy("tokens", "100000/day calendar", routes="/ask", per="team", cost="estimate", durable=True)
    """)
    options = {"host": database["HOST"], "port": database["PORT"], "user": database["USER"], "dbname": database["NAME"]}

    def recorded(team):
        with psycopg.connect(**options) as connection:
            query = "SELECT used FROM ratelimits_usagerecord WHERE customer = %s ORDER BY ends"
            return [used for (used,) in connection.execute(query, [f"team:{team}"])]

    def wait_for(figures, team):
        with suppress(AssertionError):
            wait_until(lambda: recorded(team) == figures, 10)
        assert recorded(team) == figures

    def served(team, requests):
        return 3 * web.flood("/ask", requests, clients=8, headers={"X-Team": team})[200]

    def set_billing_day(**from_now):
        """For the teams whose plans no worker has read yet."""
        billing_day = datetime.now(UTC) + timedelta(**from_now)
        (tmp_path / "started").write_text(billing_day.isoformat())
        return billing_day

    set_billing_day(hours=12)
    with site.gunicorn(workers=3) if server == "gunicorn" else site.uvicorn("--workers", 2) as web:
        site.python("from ratelimits import charge; charge('tokens', key='spent', cost=100000)")
        total = served("acme", 100)
        assert served("spent", 100) == 0
        with psycopg.connect(**options) as dump:
            dump.execute("LOCK TABLE ratelimits_count")
            total += served("acme", 100)
            assert served("spent", 50) == 0
        assert total == 600
        wait_for([total], "acme")

        site.python("from ratelimits import grant; grant('tokens', key='spent', amount=30, id='order')")
        wait_until(lambda: served("spent", 1))
        assert 3 + sum(served("spent", 1) for _ in range(20)) == 21  # Then the estimate no longer fits.
        wait_for([100_021], "spent")

        billing_day = set_billing_day(seconds=3)
        total = 0
        while datetime.now(UTC) < billing_day:
            total += served("bolt", 40)
        total += served("bolt", 40)
        with suppress(AssertionError):
            wait_until(lambda: sum(recorded("bolt")) == total, 10)
        assert sum(recorded("bolt")) == total
        assert len(recorded("bolt")) == 2


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(lambda site: site.gunicorn(workers=1), id="gunicorn"),
        pytest.param(lambda site: site.uvicorn(), id="uvicorn"),
        pytest.param(lambda site: site.uvicorn("--workers", 2), id="uvicorn's workers"),
    ],
)
def test_a_graceful_stop_loses_no_usage(tmp_path, start):
    site = Site(tmp_path, ROOT_URLCONF=metered_site.__name__, RATELIMITS=metered_site.RATELIMITS)
    site.set_up('make_policy("tokens", "1000/month", routes="/ask", per="team", cost="estimate")')
    (tmp_path / "started").write_text("2024-01-01T00:00Z")
    with start(site) as web:
        assert web.flood("/ask", 5, clients=1, headers={"X-Team": "acme"}) == {200: 5}
        web.send(signal.SIGTERM)
        web.process.wait()
    assert site.python("print([record.used for record in UsageRecord.objects.all()])") == "[15]"


def test_uvicorn_stops_although_the_database_does_not_answer(tmp_path, postgres):
    settings = {"DATABASES": {"default": postgres.create()}, "RATELIMITS": metered_site.RATELIMITS}
    site = Site(tmp_path, ROOT_URLCONF=metered_site.__name__, **settings)
    site.set_up('make_policy("tokens", "1000/month", routes="/ask", per="team", cost="estimate")')
    (tmp_path / "started").write_text("2024-01-01T00:00Z")
    with site.uvicorn() as web:
        assert web.get("/ask", headers={"X-Team": "acme"}).status == 200
        postgres.freeze()
        try:
            web.send(signal.SIGTERM)
            wait_until(lambda: "Finished server process" in web.log())
        finally:
            postgres.thaw()


def test_on_sqlite_a_record_waits_for_the_sites_transaction(tmp_path):
    site = Site(tmp_path, ROOT_URLCONF=metered_site.__name__)
    site.set_up('make_policy("tokens", "100/month", routes="/slow", per=[])')
    used = "from ratelimits.models import UsageRecord; print([each.used for each in UsageRecord.objects.all()])"
    with site.gunicorn(workers=1) as web:
        assert web.get("/slow").status == 200
        wait_until(lambda: site.python(used) == "[1]")
