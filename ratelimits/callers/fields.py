"""Values that the caller chose (a header, a query parameter, a field of the body), in each way a view may read them."""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import copy
from functools import partial
from io import SEEK_END, BufferedReader, BytesIO, RawIOBase
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.core.files.uploadhandler import FileUploadHandler, MemoryFileUploadHandler, TemporaryFileUploadHandler
from django.http import HttpRequest, QueryDict, RawPostDataException, UnreadablePostError
from django.http.multipartparser import MultiPartParser
from django.utils.datastructures import MultiValueDict
from rest_framework import parsers
from rest_framework.request import Request

from ratelimits.utils import internals
from ratelimits.utils.urlconf import Endpoint

MAX_VALUES = 20
MAX_VALUE_LENGTH = 1024
MAX_PARSED = 10 * 2**20  # Of a body that Django would not hold, but that a view may parse from the stream.
# Normalising takes quadratic time. It joins at most four characters, so longer text never becomes a short value.
_LONGEST_NORMALISED = 4 * MAX_VALUE_LENGTH
_MAY_BE_OBJECT = re.compile(r'\s*+(\{\s*+"|\{?\s*+$)')
_decode_json = json.JSONDecoder(object_pairs_hook=tuple, strict=False).raw_decode
_FORM = "application/x-www-form-urlencoded"
_CHUNK = 2**16

Fields = list[tuple[Any, Any]]  # Names and values. A name may repeat.


class _TooLarge(Exception):
    """The view may find a value in this body, and we cannot within our bounds."""


def fold(text: str) -> str | None:
    """One spelling for what a view would take as the same value. None if it is blank."""
    text = text.strip()
    if len(text) <= _LONGEST_NORMALISED:
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).strip()
    return text.casefold() or None


def read_field(request: HttpRequest, given: Any, part: str, endpoint: Endpoint | None) -> list[str | None]:
    """Each value that the view may see, with None for the caller's address. Empty if they cannot all be told.

    ``given`` is the same request as the entry point has it, which may be in DRF's wrapper.
    """
    source, _, name = part.partition(":")
    found: list[Any] = []
    if source == "header":
        found = [request.headers.get(name)]
    elif source == "query":
        with suppress(Exception):  # There are too many fields, or no such charset. The view will refuse that.
            found = request.GET.getlist(name)
    else:
        if "_ratelimits_body" not in vars(request):
            vars(request)["_ratelimits_body"] = _read_body(request, given, endpoint)
        fields = vars(request)["_ratelimits_body"]
        if fields is None:
            return []
        # Whoever has parsed the body already may have used it up.
        parsed = [field for body in internals.parsed_bodies(given) for field in _fields(body)]
        found = [value for key, value in fields + parsed if key == name]
    return _distinct_values(found)


def _distinct_values(found: list[Any]) -> list[str | None]:
    """Folded, with None for any that is blank or no text. Empty if there are too many."""
    texts: dict[str, None] = {}  # A set that keeps its order.
    for value in found:
        # A view may take any item of a list, or find the list itself to be no value.
        items = ["", *value] if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, float) and item.is_integer():  # A look-up by number takes 7.0 for 7.
                texts[str(int(item))] = None
            texts[str(item) if isinstance(item, str | int | float) else ""] = None
            if len(texts) > MAX_VALUES + ("" in texts):
                return []
    values = [fold(text) for text in texts]
    if not values or any(len(value or "") > MAX_VALUE_LENGTH for value in values):
        values.append(None)
    return list(dict.fromkeys(values))


def _fields(parsed: object) -> Fields:
    if isinstance(parsed, MultiValueDict):
        return [(name, value) for name, values in parsed.lists() for value in values]
    return list(parsed.items()) if isinstance(parsed, Mapping) else []


def _length(request: HttpRequest) -> int:
    with suppress(ValueError):
        return int(request.META.get("CONTENT_LENGTH") or 0)
    return 0


def _read_body(request: HttpRequest, given: Any, endpoint: Endpoint | None) -> Fields | None:
    """What each parser that the view may use finds, or None if that cannot be told. The view can still read it all."""
    most = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    length = _length(request)
    fits_in_memory = length > 0 and (most is None or length <= most)
    stream = internals.body_stream(request)  # Django puts a BytesIO there once it holds the body.
    if fits_in_memory or isinstance(stream, BytesIO):
        try:
            body = request.body
        except (RawPostDataException, UnreadablePostError, RequestDataTooBig):  # Streamed already, or cut short.
            return []
        return _parse(request, given, endpoint, BytesIO(body))
    if stream is None:
        return []
    replay = _Replay(stream)
    try:
        return _parse(request, given, endpoint, replay)
    finally:
        replay.hand_to(request)


def _parse(request: HttpRequest, given: Any, endpoint: Endpoint | None, body: Any) -> Fields | None:
    # A plain view may call json.loads or QueryDict on the body whatever its type, so all readers get their turn.
    is_drf = isinstance(given, Request) or bool(endpoint and endpoint.is_drf)
    readers: list[Callable[[], Fields]] = []
    if request.META.get("CONTENT_TYPE", "").startswith("multipart/"):
        readers.append(partial(_as_multipart, request, body))
    for encoding in dict.fromkeys((None, _other_encoding(request))):
        readers.append(partial(_as_json, body, encoding))
        if request.content_type == _FORM or not is_drf:
            readers.append(partial(_as_form, request, body, encoding))
    if is_drf:
        readers.append(partial(_as_drf, request, given, endpoint, body))
    fields: Fields = []
    for reader in readers:
        body.seek(0)
        try:
            fields += reader()
        except (_TooLarge, RecursionError):  # The view's stack is shallower, so it may get further.
            return None
        except Exception:  # A parser may raise anything; a broken body is the view's to refuse.
            continue
    return fields


def _other_encoding(request: HttpRequest) -> str | None:
    encoding = request.encoding or settings.DEFAULT_CHARSET
    return None if encoding.lower() == "utf-8" else encoding


def _most_parsed() -> int:
    most = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    return sys.maxsize - 1 if most is None else max(most, MAX_PARSED)


def _as_json(body: IO[bytes], encoding: str | None) -> Fields:
    """The fields of a JSON object, repeated names included. Other JSON has none, which its first bytes show."""
    data = body.read(_CHUNK)
    encoding = encoding or json.detect_encoding(data)
    if not (data and _MAY_BE_OBJECT.match(data.decode(encoding, "ignore"))):
        return []
    data += body.read(_most_parsed() - len(data))
    try:
        found = _decode_json(data.decode(encoding, "ignore").lstrip())[0]
    except ValueError:
        if body.read(1):
            raise _TooLarge from None
        raise
    return list(found) if isinstance(found, tuple) else []


def _as_form(request: HttpRequest, body: IO[bytes], encoding: str | None) -> Fields:
    if request.content_type == _FORM:
        return _fields(QueryDict(body.read(_most_parsed()), encoding=encoding))
    # Under another type, only what `request.body` would give. A file that is full of links is no list of values.
    most = settings.DATA_UPLOAD_MAX_MEMORY_SIZE or _most_parsed()
    if _length(request) > most:
        return []
    return list(QueryDict(body.read(most), encoding=encoding).items())


def _as_multipart(request: HttpRequest, body: Any) -> Fields:
    return _fields(MultiPartParser(request.META, body, [_DiscardFiles()], request.encoding).parse()[0])


def _as_drf(request: HttpRequest, given: Any, endpoint: Any, body: IO[bytes]) -> Fields:
    """What the parser that DRF would choose finds. It runs on a copy of the request, so the view's is left unread."""
    if isinstance(given, Request):
        options: Any = given.parsers, (), given.negotiator, dict(given.parser_context or {})
    else:
        view = endpoint.view_class(**getattr(endpoint.inner, "initkwargs", {}))
        match: Any = request.resolver_match  # There is one, since there is an endpoint.
        view.setup(request, *match.args, **match.kwargs)
        options = view.get_parsers(), (), view.get_content_negotiator(), view.get_parser_context(request)
    wrapper: Any = Request(copy(request), *options)
    parser = wrapper.negotiator.select_parser(wrapper, wrapper.parsers)
    if parser is None or isinstance(parser, parsers.FileUploadParser):
        return []
    if type(parser) in (parsers.JSONParser, parsers.MultiPartParser) and not _other_encoding(request):
        return []  # The other readers have seen what these would.
    if not isinstance(parser, parsers.MultiPartParser):
        data = body.read(_most_parsed())
        if body.read(1):
            raise _TooLarge
        body = BytesIO(data)
    with ExitStack() as files:
        # The site's parser may read the files. The site's upload handlers may store them, so those are not used.
        wrapper.upload_handlers = [MemoryFileUploadHandler(), _TemporaryFiles(files)]
        parsed = parser.parse(body, wrapper.content_type, wrapper.parser_context)
        return _fields(getattr(parsed, "data", parsed))


class _TemporaryFiles(TemporaryFileUploadHandler):
    """They are deleted when the stack closes. Django deletes only those of the request itself."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack

    def new_file(self, *args: Any, **kwargs: Any) -> None:
        super().new_file(*args, **kwargs)
        self._stack.enter_context(self.file)


class _DiscardFiles(FileUploadHandler):
    def receive_data_chunk(self, raw_data: bytes, start: int) -> None:
        return None

    def file_complete(self, file_size: int) -> None:
        return None


class _Replay(RawIOBase):
    """A request's stream, read only as far as needed. What has been read is kept, on disk if large, for the view."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._keeping = True  # Until the view has it, since a view reads it only once.
        self._error: OSError | None = None  # The view has to meet it too, and not take the body as ended.
        most = max(settings.FILE_UPLOAD_MAX_MEMORY_SIZE, 1)  # To Python, 0 means no limit.
        self._kept = SpooledTemporaryFile(most, dir=settings.FILE_UPLOAD_TEMP_DIR)  # noqa: SIM115

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._kept.read(len(buffer))
        if not data:
            if self._error:
                raise self._error
            try:
                data = self._source.read(len(buffer))
                if self._keeping:
                    self._kept.write(data)
            except OSError as error:
                self._error = error
                raise
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        """The base class may return less than ``size``, and would allocate all of it even for a short body."""
        if size < 0:
            return self.readall()
        chunks = []
        while size and (chunk := super().read(min(size, _CHUNK))):
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._kept.seek(offset, whence)

    def close(self) -> None:
        self._kept.close()
        super().close()

    def hand_to(self, request: HttpRequest) -> None:
        """Make this the request's stream, from its start."""
        has_read = self._kept.seek(0, SEEK_END) > 0
        if not (has_read or self._error):
            return
        self._keeping = False
        self._kept.seek(0)
        internals.replace_body_stream(request, BufferedReader(self))
        internals.call_when_closed(request, self.close)
