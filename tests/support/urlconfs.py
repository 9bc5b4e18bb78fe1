"""What the tests of moving in share."""

import re
from types import ModuleType

from rest_framework.response import Response
from rest_framework.views import APIView

from tests.sites import ROOT


def blocks(page, language):
    """The fenced examples of one language on a page of the manual."""
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found, f"{page} has no {language} example."
    return found


def block(page, language, holding):
    [found] = [each for each in blocks(page, language) if holding in each]
    return found


def urlconf(*patterns):
    module = ModuleType("urls")
    module.urlpatterns = list(patterns)
    return module


def api(**attributes):
    def answer(self, request, *args, **kwargs):
        return Response({})

    return type("View", (APIView,), {"get": answer, "post": answer, **attributes}).as_view()
