from django.urls import include, path

from testproject.controlpanel import views
from testproject.views import stand_in

urlpatterns = [
    path("health", views.health),
    path("api/servers", stand_in("GET", public=True)),
    path("api/auth/sign-in", views.SignIn.as_view()),
    path("api/auth/one-time-code", views.CheckSecret.as_view()),
    path("api/auth/reset-password", views.CheckSecret.as_view()),
    path("api/domains/whois", views.Whois.as_view()),
    path("api/domains/register", views.RegisterDomain.as_view()),
    path("api/contact", views.SendOut.as_view()),
    path("api/guest-checkout", views.SendOut.as_view()),
    path("api/ssh-keys", views.SshKeys.as_view()),
    path("api/ssh-keys/<int:id>", views.SshKey.as_view()),
    path("api/reports/export", views.ExportReport.as_view()),
    path("api/migrations/run", views.RunMigration.as_view()),
    path("api/plugins/<slug:plugin>/status", stand_in("GET")),
    path("api/plugins/<slug:plugin>/search", views.PluginSearch.as_view()),
    path("api/plugins/<slug:plugin>/reindex", views.PluginReindex.as_view()),
    path("api/plugins/<slug:plugin>/logs", views.PluginLogs.as_view()),
    path("", include("testproject.demo.urls")),
]
