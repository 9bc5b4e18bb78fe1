"""No way of writing a request escapes the budget of the value that the view sees, and the view reads it as ever."""

import asyncio
import gc
import json
import tracemalloc
from hashlib import sha256
from io import BytesIO

import pytest
from asgiref.sync import async_to_sync
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse, QueryDict, UnreadablePostError
from django.test.client import BOUNDARY, encode_multipart
from django.urls import path
from django.views.decorators.csrf import csrf_exempt
from rest_framework.parsers import DataAndFiles, MultiPartParser
from rest_framework.views import APIView

from ratelimits import charge, peek, reset
from tests.helpers import make_policy
from tests.support import views
from tests.support.clients import left

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = f"multipart/form-data; boundary={BOUNDARY}"
MB = 2**20


def seeing(read):
    return csrf_exempt(lambda request: HttpResponse(str(read(request)).strip()))


def with_own_handlers(request):
    request.upload_handlers = [TemporaryFileUploadHandler(request)]
    return f"{request.POST['email']} {request.FILES['file'].size} {type(request.FILES['file']).__name__}"


def digest(stream):
    found = sha256()
    while chunk := stream.read(50_000):
        found.update(chunk)
    return found.hexdigest()


class Renaming(MultiPartParser):
    def parse(self, *args):
        parsed = super().parse(*args)
        with parsed.files["file"] as file:
            assert file.read(1) == b"x"
        return DataAndFiles({"email": parsed.data["eMail"]}, {})


class Api(APIView):
    def post(self, request):
        return HttpResponse(request.data["email"].strip())

    put = post


class PicksParsers(Api):
    def get_parsers(self):
        return [Renaming(), views.Lines()]


class ApiUpload(APIView):
    def initial(self, request):
        request._request.upload_handlers = [TemporaryFileUploadHandler(request)]
        super().initial(request)

    def post(self, request):
        file = request.data["file"]
        return HttpResponse(f"{request.data['email']} {file.size} {type(file).__name__}")

    put = post


urlpatterns = [
    path("form", seeing(lambda request: request.POST["email"])),
    path("first", seeing(lambda request: request.POST.getlist("email")[0])),
    path("querydict", seeing(lambda request: QueryDict(request.body)["email"])),
    path("json", seeing(lambda request: json.loads(request.body)["email"])),
    path("json-list", seeing(lambda request: json.loads(request.body)["email"][0])),
    path("json-stream", seeing(lambda request: json.load(request)["email"])),
    path("upload", seeing(with_own_handlers)),
    path("stream", seeing(digest)),
    path("wsgi-input", seeing(lambda request: digest(request.META["wsgi.input"]))),
    path("lines", seeing(lambda request: len(list(request)))),
    path("resets", seeing(lambda request: reset("p", request=request))),
    path("api", Api.as_view()),
    path("wrapped", csrf_exempt(lambda request: Api.as_view()(request))),
    path("picks-parsers", PicksParsers.as_view()),
    path("api-upload", ApiUpload.as_view()),
]
pytestmark = [pytest.mark.urls(__name__), pytest.mark.django_db]


def limit(*per, **fields):
    make_policy("p", "2/hour", routes="/**", per=list(per or ["body:email"]), **fields)


def upload(size, **fields):
    return encode_multipart(BOUNDARY, {"file": SimpleUploadedFile("a.bin", b"x" * size), **fields})


WAYS = {
    "form that is JSON too": ("POST /form", FORM, '{"email":"z","x":"&email=victim&"}'),
    "JSON that is a form too": ("POST /json", FORM, '{"email":"victim","x":"&email=z&"}'),
    "form called JSON": ("PUT /querydict", JSON, '{"email":"z","x":"&email=victim&"}'),
    "form called text": ("PATCH /querydict", "text/plain", "email=victim"),
    "JSON called multipart": ("POST /json", MULTIPART, '{"email":"victim"}'),
    "repeated name": ("POST /first", FORM, "email=victim&email=z"),
    "repeated key": ("POST /json", JSON, '{"email":"z","\\u0065mail":"victim"}'),
    "list": ("POST /json-list", JSON, '{"email":["victim","z"]}'),
    "BOM": ("POST /json", JSON, '{"email":"victim"}'.encode("utf-8-sig")),
    "UTF-16": ("POST /json", JSON, '{"email":"victim"}'.encode("utf-16")),
    "UTF-32 called latin-1": ("POST /json", f"{JSON}; charset=latin-1", '{"email":"victim"}'.encode("utf-32-be")),
    "UTF-7": ("POST /api", f"{JSON}; charset=utf-7", '{"email":"+AHY-ictim"}'),
    "UTF-7 behind a plain view": ("POST /wrapped", f"{JSON}; charset=utf-7", '{"email":"+AHY-ictim"}'),
    "form under a false charset": ("PUT /querydict", f"{FORM}; charset=utf-16", "email=victim"),
    "any type": ("POST /api", "*/*", '{"email":"victim"}'),
    "any multipart": ("POST /wrapped", f"multipart/*; boundary={BOUNDARY}", upload(1, email="victim")),
    "padded value": ("POST /form", FORM, "email=" + "+" * 9000 + "victim"),
    "large JSON": ("POST /json-stream", JSON, json.dumps({"x": "x" * 3 * MB, "email": "victim"})),
    "JSON after much space": ("POST /json-stream", "text/plain", " " * 3 * MB + '{"email":"victim"}'),
    "large PUT": ("PUT /api", MULTIPART, upload(3 * MB, email="victim")),
    "own multipart parser": ("POST /picks-parsers", MULTIPART, upload(3 * MB, eMail="victim", email="z")),
    "large for an own parser": ("POST /picks-parsers", "text/plain", f"x: {'x' * 3 * MB}\nemail: victim"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("late", [False, True])
def test_the_value_that_the_view_sees_is_charged(client, way, late):
    limit(**{"who": "anonymous"} if late else {})
    line, kind, body = WAYS[way]
    charge("p", key="victim")
    first, second = (client.generic(*line.split(), body, kind, REMOTE_ADDR=f"192.0.2.{n}") for n in range(2))
    assert (first.text, second.status_code) == ("victim", 429)


def test_a_refused_upload_leaves_no_file_behind(client, settings, tmp_path, request):
    settings.FILE_UPLOAD_TEMP_DIR = tmp_path
    limit()
    charge("p", key="victim", cost=2)
    gc.disable()
    request.addfinalizer(gc.enable)
    body = upload(3 * MB, eMail="victim", other=SimpleUploadedFile("b.bin", b"x"))
    assert client.generic("POST", "/picks-parsers", body, MULTIPART).status_code == 429
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "spellings",
    [
        (7, " 7", 7.0),
        ("x" * 2000, "X" * 2000, "\uff58" * 2000),
        ("y" * 9000, "Y" * 9000, " " + "y" * 9000),
        ("\ud55c" * 400, "\u1112\u1161\u11ab" * 400, "\ud55c" * 400),
    ],
    ids=range(4),
)
def test_spellings_of_one_value_share_its_budget(client, spellings):
    limit()
    sent = [client.post("/json", {"email": each}, JSON, REMOTE_ADDR=f"192.0.2.{n}") for n, each in enumerate(spellings)]
    assert [response.status_code for response in sent] == [200, 200, 429]


def test_each_value_of_a_repeated_parameter_is_charged_once(client):
    limit("query:a", "query:b")
    client.get("/stream?a=x&a=y&a=X&b=z")
    assert [peek("p", key=(a, "z")).remaining for a in "xy"] == [1, 1]


def test_a_refusal_charges_none_of_the_values(client):
    limit("query:a")
    charge("p", key="x", cost=2)
    assert client.get("/stream?a=y&a=x").status_code == 429
    assert peek("p", key="y").remaining == 2


def test_naming_a_second_value_does_not_reset_it(client):
    limit()
    client.post("/resets", "email=me&email=victim", FORM)
    assert peek("p", key="victim").remaining == 1


UNREADABLE = {
    "many values": lambda: json.dumps({"email": list(range(100))}),
    "huge": lambda: json.dumps({"x": "x" * 11 * MB, "email": "victim"}),
    "deep": lambda: '{"email":"victim","x":' + "[" * 200_000 + "]" * 200_000 + "}",
}


@pytest.mark.parametrize("kind", UNREADABLE)
@pytest.mark.parametrize(("mode", "status"), [("enforce", 400), ("shadow", 200)])
def test_what_cannot_be_read_does_not_reach_the_view(client, kind, mode, status):
    limit(mode=mode)
    response = client.post("/stream", UNREADABLE[kind](), JSON)
    assert response.status_code == status
    assert status == 200 or response.json()["code"] == "request_unreadable"


def over_asgi(method, url, body, kind, chunked=False):
    """Through Django's own handler, whose stream is unlike the test client's."""
    headers = [(b"content-type", kind.encode()), *([] if chunked else [(b"content-length", b"%d" % len(body))])]
    scope = {"type": "http", "method": method, "path": url, "headers": headers}
    incoming, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message):
        sent.append(message)

    async_to_sync(ASGIHandler())(scope, receive, send)
    return b"".join(message.get("body", b"") for message in sent).decode()


@pytest.fixture(params=["wsgi", "asgi"])
def send(request, client, transactional_db):
    return over_asgi if request.param == "asgi" else lambda *args: client.generic(*args).text


@pytest.mark.parametrize("size", [10, 3 * MB])
@pytest.mark.parametrize("line", ["POST /upload", "POST /api-upload", "PUT /api-upload"])
def test_a_view_sets_its_own_upload_handlers(send, line, size):
    limit()
    assert send(*line.split(), upload(size, email="ann"), MULTIPART) == f"ann {size} TemporaryUploadedFile"
    assert peek("p", key="ann").remaining == 1


def test_a_view_streams_a_large_upload(send):
    limit()
    body = upload(3 * MB, email="ann")
    assert send("POST", "/stream", body, MULTIPART) == sha256(body).hexdigest()
    assert peek("p", key="ann").remaining == 1


@pytest.mark.django_db(transaction=True)
def test_a_view_streams_a_large_body_of_unknown_length():
    limit()
    body = json.dumps({"x": "x" * 3 * MB, "email": "ann"}).encode()
    assert over_asgi("POST", "/stream", body, JSON, chunked=True) == sha256(body).hexdigest()
    assert peek("p", key="ann").remaining == 1


@pytest.mark.parametrize("url", ["/stream", "/wsgi-input"])
def test_a_huge_body_with_no_fields_is_streamed_and_counted_by_address(client, url):
    limit()
    body = bytes(range(256)) * (12 * MB // 256)
    response = client.put(url, body, "application/octet-stream")
    assert (response.text, left(response)) == (sha256(body).hexdigest(), 1)


def test_a_huge_body_of_json_lines_is_streamed(client):
    limit()
    assert client.post("/lines", (json.dumps({"x": "x" * MB}) + "\n") * 12, "application/x-ndjson").text == "12"


def test_a_large_upload_is_not_held_in_memory(client):
    limit()
    body = upload(40 * MB, email="ann")
    environ = {"wsgi.input": BytesIO(body), "CONTENT_LENGTH": str(len(body)), "CONTENT_TYPE": MULTIPART}
    client.get("/stream")
    tracemalloc.start()
    try:
        response = client.generic("POST", "/upload", **environ)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.text, peek("p", key="ann").remaining) == (f"ann {40 * MB} TemporaryUploadedFile", 1)
    assert peak < 8 * MB


def test_a_view_meets_the_error_that_cut_its_body_short(client):
    class Hiccups(BytesIO):
        def read(self, size):
            if self.tell() == 0:
                self.seek(1)
                raise TimeoutError
            return super().read(size)

    limit()
    environ = {"wsgi.input": Hiccups(bytes(3 * MB)), "CONTENT_LENGTH": str(3 * MB), "CONTENT_TYPE": JSON}
    with pytest.raises(UnreadablePostError):
        client.generic("POST", "/stream", **environ)
