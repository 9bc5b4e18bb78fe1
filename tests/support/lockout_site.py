"""The sign-in views and backends that the lockout's tests use, in this process and in live sites."""

import os
import time
from contextlib import nullcontext
from pathlib import Path
from uuid import uuid4

from django.contrib import admin
from django.contrib.auth import aauthenticate, alogin, authenticate, get_user_model, login
from django.contrib.auth import views as auth_views
from django.contrib.auth.backends import BaseBackend, ModelBackend
from django.contrib.auth.hashers import MD5PasswordHasher
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models import Q
from django.http import HttpResponse, JsonResponse
from django.urls import path
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.decorators import api_view, permission_classes
from rest_framework.exceptions import AuthenticationFailed, NotFound
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework_simplejwt.views import TokenObtainPairView

from ratelimits.lockout import guard, recent_failures
from ratelimits.models import SignInEvent


class RecordingHasher(MD5PasswordHasher):
    """Slow, as real hashers are. It notes each check in the site's folder, and hangs on the password "hang"."""

    def verify(self, password, encoded):
        with Path("checks").open("a") as log:
            log.write(f"{os.getpid()} {password}\n")
        time.sleep(600 if password == "hang" else 0.05)
        return super().verify(password, encoded)


class AnyCaseBackend(ModelBackend):
    def authenticate(self, request, username=None, password=None):
        name = username.strip()
        users = get_user_model().objects.filter(Q(username__iexact=name) | Q(email__iexact=name))
        return next((user for user in users if user.check_password(password)), None)


class NicknameBackend(ModelBackend):
    def authenticate(self, request, nickname=None, password=None):
        user = by_nickname(request, {"nickname": nickname})
        return user if user and user.check_password(password) else None


def by_nickname(request, credentials):
    return get_user_model().objects.filter(first_name__iexact=credentials["nickname"]).first()


class RaisingBackend(BaseBackend):
    def authenticate(self, request, **credentials):
        raise ConnectionError("The directory is down.")


class NoOneBackend(BaseBackend):
    def authenticate(self, request, **credentials):
        return None


class RowlessBackend:
    def authenticate(self, request, username=None, password=None):
        return get_user_model()(username=username) if password == "right" else None


@api_view(["GET", "POST"])
@permission_classes([IsAuthenticated])
def basic(request):
    if "missing" in request.GET:
        raise NotFound
    return Response(str(request.user))


@api_view(["POST"])
def own(request):
    """Reads or writes, signs in without passing the request, writes, and rolls back unless the password is right."""
    if "write" in request.GET:  # With no read first, after which SQLite would not wait for its lock.
        Group.objects.create(name=f"before {uuid4()}")
    Group.objects.exists()
    with transaction.atomic() if "nested" in request.GET else nullcontext():
        user = authenticate(username=request.data["username"], password=request.data["password"])
    if "write" in request.GET or "nested" in request.GET:
        Group.objects.create(name=f"after {uuid4()}")
    if user is None:
        raise AuthenticationFailed
    return Response()


@transaction.non_atomic_requests
def lingering(request):
    """Goes on after its rollback, while other workers have the database."""
    with transaction.atomic():
        response = own(request)
        transaction.set_rollback(True)
    time.sleep(0.2)
    return response


@transaction.non_atomic_requests
async def own_async(request):
    if user := await aauthenticate(request, username=request.POST["username"], password=request.POST["password"]):
        await alogin(request, user)
    return HttpResponse(status=200 if user else 401)


@api_view(["POST"])
def code(request):
    user = get_user_model().objects.get(username=request.data["username"])
    with guard(user) as attempt:
        if not user.check_password(request.data["password"]):
            raise AuthenticationFailed
        attempt.succeed()
    return Response()


def log(request, name):
    events = SignInEvent.objects.for_user(get_user_model().objects.get(username=name))
    counts = {event.outcome: event.count for event in events}
    return JsonResponse({"log": counts, "recent": recent_failures(request, username=name).account})


def sign_up(request):
    login(request, get_user_model().objects.create_user("new"))
    return HttpResponse()


urlpatterns = [
    path("admin/", admin.site.urls),
    path("login/", auth_views.LoginView.as_view(template_name="admin/login.html")),
    path("change/", auth_views.PasswordChangeView.as_view(success_url="/")),
    path("reset/<uidb64>/<token>/", auth_views.PasswordResetConfirmView.as_view(success_url="/")),
    path("basic/", basic),
    path("token/", obtain_auth_token),
    path("jwt/", TokenObtainPairView.as_view()),
    path("own/", own),
    path("lingering/", lingering),
    path("async/", own_async),
    path("code/", code),
    path("log/<name>/", log),
    path("sign-up/", sign_up),
]
