"""Views that stand in for a real service's work, where only the limits on them are of interest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rest_framework.decorators import api_view, permission_classes
from rest_framework.permissions import AllowAny, BasePermission, IsAuthenticated
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView


class SignedInView(APIView):
    permission_classes: Sequence[type[BasePermission]] = [IsAuthenticated]


def stand_in(*methods: str, public: bool = False) -> Callable[..., Any]:
    @api_view(methods)
    @permission_classes([AllowAny if public else IsAuthenticated])
    def view(request: Request, /, **ids: str) -> Response:
        return Response({"ok": True, **ids})

    return view


def field(request: Request, name: str) -> Any:
    """A field of the body, which may be any JSON."""
    return request.data.get(name) if isinstance(request.data, Mapping) else None


@api_view(["POST"])
@permission_classes([IsAuthenticated])
def mcp(request: Request) -> Response:
    return Response({"jsonrpc": "2.0", "id": field(request, "id"), "result": {"tools": []}})
