"""Telling the files that a browser fetches on its own from the pages that a visitor or a scanner asks for."""

import re
from urllib.parse import urlsplit

from django.conf import settings
from django.http import HttpRequest

_EXTENSION = re.compile(r"\.(avif|gif|ico|jpe?g|png|svg|webp|eot|otf|ttf|woff2?|css|js|map|mjs|wasm|webmanifest)\Z")
_BY_CONVENTION = re.compile(r"/(\.well-known/.*|ads\.txt|browserconfig\.xml|manifest\.json|robots\.txt|sitemap\.xml)")


def is_asset(request: HttpRequest) -> bool:
    """It goes by the path. A header such as ``Sec-Fetch-Dest`` would let a scanner hide any request."""
    if request.method not in ("GET", "HEAD"):
        return False
    if _EXTENSION.search(request.path_info.lower()) or _BY_CONVENTION.fullmatch(request.path_info):
        return True
    folders = (urlsplit(str(url or "")).path for url in (settings.STATIC_URL, settings.MEDIA_URL))
    # An unset MEDIA_URL reads as the root of the site.
    root = request.path.removesuffix(request.path_info).rstrip("/")
    return any(request.path.startswith(folder) for folder in folders if folder.rstrip("/") not in ("", root))
