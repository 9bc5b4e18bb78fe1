from django.contrib import admin
from django.urls import path

from ratelimits.views import limits_page
from testproject.demo.views import home

urlpatterns = [
    path("", home),
    path("limits/", limits_page, name="limits"),
    path("admin/", admin.site.urls),
]
