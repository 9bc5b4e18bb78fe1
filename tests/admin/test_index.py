"""The links on the admin's index."""

import re

import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.urls import path, reverse

import ratelimits.admin
from ratelimits.models import Policy
from tests.support.urlconfs import urlconf

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.support.policy_site")]
PAGES = {"Activity", "Usage", "Look up a caller", "Locked accounts"}


def links(response):
    found = re.findall(r'<a href="([^"]+)"[^>]*>([^<]+)</a>', response.text)
    return {text: href for href, text in found if text in PAGES}


@pytest.mark.usefixtures("second_admin_site")
@pytest.mark.parametrize("site", ["admin", "staff"])
@pytest.mark.parametrize(
    ("permission", "shown"),
    [
        ("view_policy", {"Activity", "Usage", "Look up a caller"}),
        ("change_policy", {"Activity", "Usage", "Look up a caller"}),
        ("unlock_signincounter", {"Locked accounts"}),
        ("view_tier", set()),
    ],
)
def test_staff_are_linked_to_the_pages_that_they_may_open(client, admin_client, site, permission, shown):
    user = User.objects.create_user("support", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename=permission))
    client.force_login(user)
    assert set(links(client.get(f"/{site}/"))) == shown
    every = links(admin_client.get(f"/{site}/"))
    assert {name: client.get(every[name]).status_code for name in PAGES} == {
        name: 200 if name in shown else 403 for name in PAGES
    }


def test_the_sidebar_and_the_tabs_mark_the_same_page(admin_client):
    page = admin_client.get(reverse("admin:ratelimits_activity"))
    assert re.findall(r'aria-current="page">([^<]+)</a>', page.text) == ["Activity", "Activity"]


def test_a_site_that_unregisters_policies_gets_no_links_to_the_console(admin_client, settings):
    site = admin.AdminSite(name="own")
    ratelimits.admin.register(site)
    site.unregister(Policy)
    settings.ROOT_URLCONF = urlconf(path("own/", site.urls))
    index = admin_client.get("/own/")
    assert set(links(index)) == {"Locked accounts"}
    assert "Look up a caller" not in index.text
