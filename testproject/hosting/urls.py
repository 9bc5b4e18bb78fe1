from django.urls import include, path

from testproject.hosting import views
from testproject.views import mcp, stand_in

api = [
    path("orders", stand_in("GET", "POST")),
    path("domains", stand_in("GET")),
    path("domains/availability", views.Availability.as_view()),
    path("domains/availability/<int:jobId>", stand_in("GET")),
    path("domains/nameservers/lookup", stand_in("POST")),
    path("domains/nameservers/validate", stand_in("POST")),
    path("domains/bulk/renew", stand_in("POST")),
    path("domains/bulk/lock", stand_in("POST")),
    path("domains/<int:id>/email-verification", stand_in("GET")),
    path("domains/<int:id>/email-verification/actions/resend", stand_in("POST")),
    path("domains/<int:id>/actions/request-epp", stand_in("POST")),
    path("vps/<int:id>/console", stand_in("GET")),
    path("vps/<int:id>/agent/exec", stand_in("GET", "POST")),
    path("vps/<int:id>/actions/reset-password", stand_in("POST")),
    path("vps/<int:id>/actions/rebuild", views.Rebuild.as_view()),
    path("shared-hosting/<int:accountId>/actions/reset-password", stand_in("POST")),
    path("shared-hosting/<int:accountId>/email-accounts/<address>/password", stand_in("PUT")),
    path("shared-hosting/<int:accountId>/wordpress/actions/scan", stand_in("GET")),
    path("shared-hosting/wordpress/batch", stand_in("POST")),
    path("invoices/<int:id>/actions/resend", stand_in("POST")),
    path("account/currency", stand_in("PUT")),
    path("tickets", views.Tickets.as_view()),
    path("mail-relay/actions/unblock", stand_in("POST")),
]
urlpatterns = [
    path("api/v2/", include(api)),
    path("api/jobs/<int:jobId>", stand_in("GET")),
    path("mcp", mcp),
    path("client/domain-search", views.DomainSearch.as_view()),
    path("", include("testproject.demo.urls")),
]
