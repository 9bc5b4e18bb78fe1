"""The views whose input or outcome matters to a limit. None knows of that: the routes in policies.toml find them."""

from rest_framework import serializers
from rest_framework.exceptions import APIException
from rest_framework.request import Request
from rest_framework.response import Response

from testproject.views import SignedInView, field


class Lookup(serializers.Serializer[None]):
    names = serializers.ListField(child=serializers.SlugField(), min_length=1, max_length=50)
    extensions = serializers.ListField(child=serializers.SlugField(), min_length=1, max_length=10)


def domains_asked(request: Request) -> list[str]:
    """Each name with each extension. Empty if the request is not a valid lookup."""
    try:
        lookup = Lookup(data=request.data if request.method == "POST" else request.GET)
    except APIException:  # The body cannot be parsed.
        return []
    if not lookup.is_valid():
        return []
    return [f"{name}.{end}" for name in lookup.validated_data["names"] for end in lookup.validated_data["extensions"]]


def is_critical(request: Request) -> bool:
    try:
        return bool(field(request, "priority") == "critical")
    except APIException:  # The body cannot be parsed.
        return False


class DomainSearch(SignedInView):
    def get(self, request: Request) -> Response:
        if domains := domains_asked(request):
            return Response({"available": domains})
        return Response({"detail": "Give 1 to 50 names and 1 to 10 extensions."}, 422)


class Availability(DomainSearch):
    post = DomainSearch.get


class Rebuild(SignedInView):
    def post(self, request: Request, id: int) -> Response:
        if field(request, "image") not in ("debian", "ubuntu"):
            return Response({"detail": "The image must be debian or ubuntu."}, 422)
        return Response({"rebuilding": id}, 202)


class Tickets(SignedInView):
    def post(self, request: Request) -> Response:
        return Response({"critical": is_critical(request)}, 201)
