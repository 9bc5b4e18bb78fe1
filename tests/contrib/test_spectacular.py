import json

import jsonschema
import pytest
from django.test import override_settings
from django.urls import include, path
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiResponse, extend_schema
from drf_spectacular.validation import validate_schema
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.viewsets import ViewSet

from ratelimits.responses import Responder
from tests.helpers import make_policy
from tests.sites import Site
from tests.support.manual import block

pytestmark = [pytest.mark.django_db, pytest.mark.urls(__name__)]
REFUSAL_HEADERS = {"Retry-After", "X-Refused-Request-Id"}
LIMIT_HEADERS = {"X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"}
SPECTACULAR = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}

with override_settings(REST_FRAMEWORK=SPECTACULAR):  # `extend_schema` reads this as it decorates.

    class Things(ViewSet):
        schema = AutoSchema()
        lookup_value_regex = "[0-9]+"

        @extend_schema(responses={200: dict})
        def list(self, request):
            return Response({})

        @extend_schema(request=None, responses={201: dict, 429: OpenApiResponse(str, "The site's words.")})
        def create(self, request):
            return Response({})

        @extend_schema(responses={200: dict})
        def retrieve(self, request, pk):
            return Response({})


class Scoped(Things):
    throttle_scope = "strict"


class Bare(Things):
    throttle_classes = []


class Own(Responder):
    reset_format = "iso"
    content_type = "application/vnd.own+json"

    def body(self, request, decision, refusal):
        return {"errors": [{"wait": decision.retry_after}]}


router = DefaultRouter()
for name, view in (("things", Things), ("scoped", Scoped), ("bare", Bare)):
    router.register(name, view, name)
urlpatterns = [path("api/", include(router.urls))]


@pytest.fixture(autouse=True)
def _installed(settings, monkeypatch):
    monkeypatch.setattr(AutoSchema, "get_operation", AutoSchema.get_operation)
    settings.REST_FRAMEWORK = settings.REST_FRAMEWORK | SPECTACULAR
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "drf_spectacular"]


def generate():
    schema = SchemaGenerator().get_schema(public=True)
    validate_schema(schema)
    return schema


def limited(schema):
    return {url for url, operations in schema["paths"].items() if "429" in operations["get"]["responses"]}


def test_only_operations_that_can_be_refused_are_marked():
    assert limited(generate()) == set()
    make_policy("strict", "1/min")
    make_policy("one", "1/min", routes=["GET /api/things/{pk}", "view:bare-list", "PUT /**"])
    make_policy("trial", "1/min", routes=["/**"], mode="shadow")
    make_policy("excluded", "1/min", routes=["/api/bare/**"], exclude=["view:bare-detail"])
    assert limited(generate()) == {"/api/scoped/", "/api/scoped/{id}/", "/api/things/{id}/", "/api/bare/"}


def test_without_the_middleware_a_view_with_no_entry_point_is_not_marked(settings):
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    make_policy("lists", "1/min", routes=["/api/{any}"])
    assert limited(generate()) == {"/api/things/", "/api/scoped/"}


@pytest.mark.parametrize(
    "responder",
    [f"ratelimits.responses.{kind}Responder" for kind in ("", "Laravel", "JsonRpc", "Ietf")] + [f"{__name__}.Own"],
)
def test_the_schema_describes_the_real_responses(settings, client, responder):
    settings.RATELIMITS = {"RESPONDERS": {"/api/things/**": responder}}
    make_policy("all", "1/min", routes=["/**"])
    schema = generate()
    documented = schema["paths"]["/api/things/"]["get"]["responses"]
    for status in ("200", "429"):
        response = client.get("/api/things/")
        sent = {name: value for name, value in response.items() if "RateLimit" in name or name in REFUSAL_HEADERS}
        assert str(response.status_code) == status
        assert {name: header["schema"]["type"] for name, header in documented[status]["headers"].items()} == {
            name: "integer" if value.isdigit() else "string" for name, value in sent.items()
        }
    reference = documented["429"]["content"][response["Content-Type"]]["schema"]["$ref"]
    body = schema["components"]["schemas"][reference.rpartition("/")[2]]
    assert set(body["properties"]) == set(response.json())
    jsonschema.validate(response.json(), body)


def test_a_declared_429_is_kept_and_a_hidden_policy_promises_no_headers():
    make_policy("all", "1/min", routes=["/**"], show_in_headers=False)
    responses = generate()["paths"]["/api/things/"]["post"]["responses"]
    assert responses["429"]["description"] == "The site's words."
    assert set(responses["429"]["headers"]) == {*REFUSAL_HEADERS, *LIMIT_HEADERS}
    assert "headers" not in responses["201"]


@pytest.mark.live
def test_the_documented_settings_and_the_real_command(tmp_path):
    (tmp_path / "own.py").write_text(f"from tests.settings import *\n{block('docs/openapi.md', 'python', 'APPS')}")
    site = Site(tmp_path, "own", ROOT_URLCONF=__name__, SPECTACULAR_SETTINGS={"SCHEMA_PATH_PREFIX_TRIM": True})
    site.set_up("make_policy('all', '1/min', routes=['/api/things'])")
    schema = json.loads(site.manage("spectacular", "--validate", "--format", "openapi-json").stdout)
    assert limited(schema) == {"/things/"}
    assert "RateLimitRefusal" in schema["components"]["schemas"]
