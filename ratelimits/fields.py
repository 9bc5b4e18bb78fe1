"""Values that the caller chose (a header, a query parameter, a field of the body), read as the view reads them."""

import json
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from types import SimpleNamespace
from typing import Any

from django.conf import settings
from django.core.exceptions import SuspiciousOperation
from django.http import HttpRequest, QueryDict
from django.http.multipartparser import MultiPartParser
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.request import Empty

from ratelimits.endpoints import Endpoint

MAX_VALUE_LENGTH = 1024


def fold(value: object) -> str | None:
    """One spelling for what a view would take as the same text. None for what is not a usable value."""
    if not isinstance(value, str | int | float) or len(text := str(value).strip()) > MAX_VALUE_LENGTH:
        return None
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).strip() or None


def read_field(request: HttpRequest, given: Any, source: str, name: str, endpoint: Endpoint | None) -> str | None:
    """``given`` is the same request as the door has it, which may be in DRF's wrapper."""
    if source == "header":
        return fold(request.headers.get(name))
    if source == "query":
        with suppress(SuspiciousOperation, ValueError):  # Too many fields: the view's to refuse.
            return fold(request.GET.get(name))
        return None
    if (parsed := given.__dict__.get("_full_data", Empty)) is not Empty:  # DRF's parser may have used the body up.
        return fold(parsed.get(name)) if isinstance(parsed, Mapping) else None
    if (readings := request.__dict__.get("_ratelimits_body")) is None:
        readings = request.__dict__["_ratelimits_body"] = _readings(request, endpoint)
    # A body that reads in two ways would let the caller show us one value and the view another.
    values = {fold(reading.get(name)) for reading in readings if isinstance(reading, Mapping) and name in reading}
    return values.pop() if len(values) == 1 else None


def _readings(request: HttpRequest, endpoint: Endpoint | None) -> list[Any]:
    """The body as each parser that the view may use would see it. It stays readable for the view."""
    readers = [_as_form, _as_json]
    if endpoint and endpoint.is_drf and request.content_type != "multipart/form-data":
        readers = [lambda request: _as_drf(request, endpoint)]
    readings = []
    for reader in readers:
        with suppress(Exception):  # A parser may raise anything; a broken body is the view's to refuse.
            readings.append(reader(request))
    return readings


def _as_json(request: HttpRequest) -> Any:
    return json.loads(request.body)


def _as_form(request: HttpRequest) -> Any:
    if request.content_type == "application/x-www-form-urlencoded":
        return QueryDict(request.body, encoding=request.encoding)
    if request.content_type != "multipart/form-data":
        return None
    with suppress(Exception):  # Too large to hold, or already streamed: then only POST has the fields.
        return MultiPartParser(request.META, BytesIO(request.body), [], request.encoding).parse()[0]
    return request.POST


def _as_drf(request: HttpRequest, endpoint: Endpoint) -> Any:
    media_type = request.META.get("CONTENT_TYPE", "")
    parsers = [parser() for parser in endpoint.option("parser_classes")]
    typed: Any = SimpleNamespace(content_type=media_type)
    parser: Any = DefaultContentNegotiation().select_parser(typed, parsers)
    context = {"request": request, "encoding": request.encoding or settings.DEFAULT_CHARSET}
    return parser.parse(BytesIO(request.body), media_type, context)
