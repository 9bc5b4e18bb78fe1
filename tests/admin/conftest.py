import pytest
from django.contrib import admin
from django.urls import path

import ratelimits.admin
from tests.support import policy_site
from tests.support.urlconfs import urlconf


@pytest.fixture
def second_admin_site(settings):
    """At /staff/. The policy site does not have it, because a policy's form looks at every URL."""
    ratelimits.admin.register(site := admin.AdminSite(name="staff"))
    settings.ROOT_URLCONF = urlconf(*policy_site.urlpatterns, path("staff/", site.urls))
