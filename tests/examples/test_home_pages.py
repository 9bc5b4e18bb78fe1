import pytest

from ratelimits.models import Policy
from testproject.demo.catalogue import read_tour, site_file
from tests.support.clients import Caller, hang_up, token_of
from tests.support.commands import import_policies
from tests.support.examples import install

pytestmark = [pytest.mark.django_db, pytest.mark.parametrize("site", ["controlpanel", "monitoring", "hosting"])]


def test_each_request_of_the_tour_reaches_a_view_and_names_a_policy(site, settings):
    install(site, settings)
    for stop in (stop for stops in read_tour()["sections"].values() for stop in stops):
        response = Caller("alice").send(stop["request"], stop.get("body"))
        hang_up(response)
        assert response.status_code not in (403, 404, 405), stop
        assert "policy" not in stop or Policy.objects.filter(name=stop["policy"]).exists()


def test_importing_the_policies_warns_of_nothing(site, settings, capsys):
    install(site, settings)
    Policy.objects.all().delete()
    assert "Imported" in import_policies(site_file("policies.toml"))
    assert capsys.readouterr().err == ""


def test_no_policy_counts_the_home_page(site, settings):
    install(site, settings)
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "testproject.demo"]
    page = Caller().get("/")
    assert token_of("alice") in page.text
    assert "X-RateLimit-Limit" not in page
