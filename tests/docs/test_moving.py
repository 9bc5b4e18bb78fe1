"""What docs/moving.md says of django-ratelimit's decorator and DRF's throttle attributes."""

from django.http import HttpResponse
from django.urls import path

from tests.support.commands import import_policies
from tests.support.manual import block
from tests.support.urlconfs import api, urlconf


def test_the_policy_does_what_the_decorator_did(db, client, settings):
    import_policies(block("docs/moving.md", "toml", "policies.subscribe"))
    settings.ROOT_URLCONF = urlconf(path("", lambda request: HttpResponse(), name="subscribe"))
    emails = ["ann@x.org"] * 5 + ["Ann@x.org", "bob@x.org"]
    assert [client.post("/", {"email": email}).status_code for email in emails] == [200] * 5 + [429, 200]
    assert client.get("/").status_code == 200


def test_only_exclude_exempts_a_view_from_a_routes_policy(db, client, settings):
    import_policies('[policies.api]\nroutes = ["/api/**"]\nexclude = ["/api/excluded"]\nlimits = ["1/min"]')
    settings.ROOT_URLCONF = urlconf(path("api/unthrottled", api(throttle_classes=[])), path("api/excluded", api()))
    assert [client.get("/api/unthrottled").status_code for _ in range(2)] == [200, 429]
    assert [client.get("/api/excluded").status_code for _ in range(2)] == [200, 200]


def test_a_scope_covers_every_method_and_a_route_only_its_own(db, client, settings):
    import_policies('[policies.uploads]\nroutes = ["POST /api/uploads"]\nlimits = ["1/min"]')
    settings.ROOT_URLCONF = urlconf(path("api/uploads", api(throttle_scope="uploads")))
    assert [client.get("/api/uploads").status_code for _ in range(2)] == [200, 429]
    settings.ROOT_URLCONF = urlconf(path("api/uploads", api()))
    assert [client.get("/api/uploads").status_code, client.post("/api/uploads").status_code] == [200, 429]
