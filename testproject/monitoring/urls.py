from django.urls import include, path

from ratelimits.views import my_usage
from testproject.demo.views import usage_bar
from testproject.monitoring import metering, views
from testproject.views import mcp, stand_in

api = [
    path("hosts", views.Hosts.as_view()),
    path("hosts/<int:id>", views.Host.as_view()),
    path("usage", my_usage),
    path("billing", views.Billing.as_view()),
    path("alerts/<uuid:uuid>/test", views.SendTestAlert.as_view()),
    path("certificate-agent/report", views.AgentReport.as_view()),
]
portal = [
    path("alerts/<uuid:uuid>/test", stand_in("POST")),
    path("assistant/chat", stand_in("POST")),
    path("assistant/summaries", stand_in("POST")),
    path("assistant/playbooks", stand_in("POST")),
    path("hosts", stand_in("GET", "POST")),
    path("hosts/<int:id>", stand_in("GET", "PUT", "DELETE")),
    path("hosts/<int:id>/scan", stand_in("POST")),
    path("check-profiles", stand_in("GET", "POST")),
    path("check-profiles/<int:id>", stand_in("GET", "PUT", "DELETE")),
    path("checks/<int:id>/run", stand_in("POST")),
    path("reports/<int:id>/test", stand_in("POST")),
    path("integrations/<int:id>/sync", stand_in("POST")),
    path("invitations", stand_in("POST")),
]
urlpatterns = [
    path("api/v1/", include(api)),
    path("portal/", include(portal)),
    path("ai/ask", metering.Ask.as_view()),
    path("mcp", mcp),
    path("login", views.SignIn.as_view()),
    path("two-factor", views.TwoFactor.as_view()),
    path("sso", stand_in("POST", public=True)),
    path("forgot-password", stand_in("POST", public=True)),
    path("shared/<slug:report>", stand_in("GET", public=True)),
    path("badges/<slug:host>", stand_in("GET", public=True)),
    path("status/<slug:team>", stand_in("GET", public=True)),
    path("check", stand_in("GET", "POST", public=True)),
    path("usage-bar", usage_bar, name="usage-bar"),
    path("", include("testproject.demo.urls")),
]
