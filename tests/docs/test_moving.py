"""The django-ratelimit example in docs/moving.md."""

from django.http import HttpResponse
from django.urls import path

from tests.support.commands import import_policies
from tests.support.manual import block
from tests.support.urlconfs import urlconf


def test_the_policy_does_what_the_decorator_did(db, client, settings):
    import_policies(block("docs/moving.md", "toml", "policies.subscribe"))
    settings.ROOT_URLCONF = urlconf(path("", lambda request: HttpResponse(), name="subscribe"))
    emails = ["ann@x.org"] * 5 + ["Ann@x.org", "bob@x.org"]
    assert [client.post("/", {"email": email}).status_code for email in emails] == [200] * 5 + [429, 200]
    assert client.get("/").status_code == 200
