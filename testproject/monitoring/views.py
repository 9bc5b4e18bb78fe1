"""No view knows of its limits: the routes in policies.toml find them."""

from typing import Any

from django.contrib.auth import authenticate, login
from django.contrib.auth.models import User
from rest_framework import serializers
from rest_framework.authentication import TokenAuthentication
from rest_framework.permissions import IsAdminUser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from testproject.views import SignedInView, field

TWO_FACTOR_CODE = "123456"


class ApiView(SignedInView):
    authentication_classes = [TokenAuthentication]


class Hosts(ApiView):
    def get(self, request: Request) -> Response:
        return Response({"hosts": [{"id": 1, "name": "example.com"}]})

    def post(self, request: Request) -> Response:
        if not field(request, "name"):
            return Response({"message": "A host needs a name."}, 422)
        return Response({"id": 2}, 201)


class Host(ApiView):
    def get(self, request: Request, id: int) -> Response:
        return Response({"id": 1, "name": "example.com"}) if id == 1 else Response({"message": "Not found."}, 404)


class Billing(ApiView):
    permission_classes = [IsAdminUser]

    def get(self, request: Request) -> Response:
        return Response({"invoices": []})


class SendTestAlert(ApiView):
    def post(self, request: Request, uuid: Any) -> Response:
        return Response({"sent": True})


class AgentAuthentication(TokenAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Any]:
        return self.authenticate_credentials(request.headers.get("X-Agent-Token", ""))


class AgentReport(SignedInView):
    authentication_classes = [AgentAuthentication]

    def post(self, request: Request) -> Response:
        return Response({"received": True})


class Credentials(serializers.Serializer[None]):
    email = serializers.EmailField()
    password = serializers.CharField()


class SignIn(APIView):
    authentication_classes = []

    def post(self, request: Request) -> Response:
        form = Credentials(data=request.data)
        form.is_valid(raise_exception=True)
        email, password = form.validated_data["email"], form.validated_data["password"]
        owner = User.objects.filter(email__iexact=email).first()
        user = authenticate(request, username=owner.username if owner else email, password=password)
        if user is None:
            return Response({"message": "Wrong e-mail address or password."}, 422)
        request.session["pending_account"] = user.pk
        return Response({"next": "/two-factor"})


class TwoFactor(APIView):
    authentication_classes = []

    def post(self, request: Request) -> Response:
        user = User.objects.filter(pk=request.session.get("pending_account", 0)).first()
        if user is None or field(request, "code") != TWO_FACTOR_CODE:
            return Response({"message": "Wrong code."}, 422)
        del request.session["pending_account"]
        login(request, user)
        return Response({"next": "/portal/hosts"})
