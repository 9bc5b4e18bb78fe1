from django.contrib import admin
from django.urls import path

from testproject.demo.views import home

urlpatterns = [
    path("", home),
    path("admin/", admin.site.urls),
]
