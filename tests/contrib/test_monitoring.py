import logging
import re

import pytest
from django.http import HttpResponse
from django.urls import path
from prometheus_client.parser import text_string_to_metric_families

from ratelimits import RateLimited, charge
from ratelimits.signals import request_refused
from tests.helpers import make_policy, statuses
from tests.servers import wait_until
from tests.sites import ROOT, Site
from tests.support.manual import block

PAGE = "docs/monitoring.md"
urlpatterns = [path("invite/<code>/", lambda request, code: HttpResponse())]
pytestmark = pytest.mark.urls(__name__)


@pytest.fixture
def refusals():
    exec(block(PAGE, "python", "@receiver"), example := {})
    yield example["refusals"]
    request_refused.disconnect(example["note_refusal"])


def test_the_signal_is_sent_once_for_each_real_refusal(db, client, refusals):
    make_policy("invites", "2/hour", routes=["/**"])
    make_policy("trial", "1/hour", routes=["/**"], mode="shadow")
    make_policy("mail", "1/day", per=[])
    assert statuses(lambda: client.get("/invite/x/"), 4) == [200, 200, 429, 429]
    charge("mail")
    with pytest.raises(RateLimited):
        charge("mail")
    assert [refusal[:2] for refusal in refusals] == [("invites", 429), ("invites", 429), ("mail", 429)]


def test_a_flood_is_one_record_with_the_documented_attributes_and_no_secret(db, client, caplog):
    make_policy("invites", "1/hour", routes=["/**"], per=["query:email"])
    responses = [client.get("/invite/s3cret/?email=ann@example.com") for _ in range(20)]
    [record] = caplog.records
    table = (ROOT / PAGE).read_text().partition("| Attribute |")[2].partition("\n\n")[0]
    found = {name: getattr(record, name) for name in re.findall(r"^\| `(\w+)`", table, re.MULTILINE)}
    assert not re.search("s3cret|ann@", f"{record.getMessage()} {found.pop('caller')}")
    assert (record.name, record.levelno) == ("ratelimits.refusals", logging.WARNING)
    assert found == {
        "status_code": 429,
        "policy": "invites",
        "address": "127.0.0.1",
        "user_pk": None,
        "route": "GET /invite/{code}",
        "shadow": False,
        "request_id": responses[1].json()["requestId"],
    }


def scrape(server):
    families = text_string_to_metric_families(server.get("/metrics").data.decode())
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


@pytest.mark.live
def test_metrics_add_up_over_workers_and_follow_an_outage(tmp_path, redis_server):
    site = Site(tmp_path, ROOT_URLCONF="own_urls", CACHES={"default": redis_server.cache}, RATELIMITS={"TIMEOUT": 10})
    (tmp_path / "own_urls.py").write_text(block(PAGE, "python", "import metrics"))
    site.set_up(
        "make_policy('api', '40/hour', routes=['/api'], on_outage='allow')\n"
        "make_policy('trial', '10/hour', routes=['/other'], mode='shadow')"
    )
    with site.gunicorn(workers=2) as server:
        refused = server.get("/metrics")
        assert (refused.status, b"PROMETHEUS_MULTIPROC_DIR" in refused.data) == (503, True)
    with site.gunicorn(workers=1) as server:
        assert scrape(server)["ratelimits_store_down",] == 0

    (tmp_path / "metrics").mkdir()
    site.env["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path / "metrics")
    with site.gunicorn("--max-requests", 50, workers=3) as server:
        assert scrape(server)["ratelimits_decisions_total", "api", "refused"] == 0
        assert server.flood("/api", 150, clients=6) == {404: 40, 429: 110}
        assert server.flood("/other", 15, clients=6) == {404: 15}
        wanted = {
            ("allowed", "api"): 40,
            ("api", "refused"): 110,
            ("allowed", "trial"): 10,
            ("trial", "would_refuse"): 5,
        }
        wait_until(lambda: wanted == {key[1:]: n for key, n in scrape(server).items() if n and "decisions" in key[0]})
        assert 50 <= scrape(server)["ratelimits_store_seconds_count",] <= 165
        assert len(list((tmp_path / "metrics").glob("counter_*"))) > 1

        redis_server.stop()
        wait_until(lambda: server.get("/api").status == 404 and scrape(server)["ratelimits_store_down",] == 1)
        redis_server.start()
        wait_until(lambda: server.get("/api") and scrape(server)["ratelimits_store_down",] == 0)


@pytest.mark.quick
@pytest.mark.live
def test_one_process_needs_no_folder_and_shows_each_series_before_any_request(tmp_path):
    site = Site(tmp_path, ROOT_URLCONF="own_urls", ALLOWED_HOSTS=["*"])
    (tmp_path / "own_urls.py").write_text(block(PAGE, "python", "import metrics"))
    site.set_up("make_policy('api', '40/hour', routes=['/api'])")
    assert site.python("from django.test import Client\nprint(Client().get('/metrics').status_code)") == "200"
    with site.uvicorn() as server:
        assert scrape(server)["ratelimits_decisions_total", "api", "refused"] == 0


@pytest.mark.live
def test_no_integration_is_imported_unless_it_is_used(tmp_path):
    code = (
        "import sys, ratelimits.testing, ratelimits.operations.scaffold as s, django.test as t\n"
        "s.starter_file(); t.Client().get('/')\n"
        "print({'pytest', 'prometheus_client', 'drf_spectacular', 'axes', 'allauth'} & set(sys.modules))"
    )
    assert Site(tmp_path).manage("shell", "-v0", "-c", code).stdout.strip() == "set()"
