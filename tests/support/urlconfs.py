"""URLconfs and views that a test makes for itself."""

from types import ModuleType

from rest_framework.response import Response
from rest_framework.views import APIView


def urlconf(*patterns):
    module = ModuleType("urls")
    module.urlpatterns = list(patterns)
    return module


def api(**attributes):
    def answer(self, request, *args, **kwargs):
        return Response({})

    return type("View", (APIView,), {"get": answer, "post": answer, **attributes}).as_view()
