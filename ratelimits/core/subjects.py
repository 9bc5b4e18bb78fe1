"""How callers are named: by operators (subjects) and in a store's keys (idents)."""

import re
from base64 import urlsafe_b64encode
from hashlib import blake2b
from typing import NamedTuple, Self

from ratelimits.core.addresses import canonical_network, parse_address
from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.policies import parse_text
from ratelimits.core.translation import gettext as _

MAX_SUBJECT_LENGTH = 255
_LONGEST_IN_CLEAR = 24
_FINGERPRINT = re.compile(r"#[A-Za-z0-9_-]{12}")
# A user's primary key is written in clear if it is short and cannot be an e-mail address. A tenant's name may follow.
_PLAIN_PRIMARY_KEY = re.compile(r"[A-Za-z0-9_-]{1,36}(~[A-Za-z0-9_-]{1,63})?")


class Subject(NamedTuple):
    """``ip:203.0.113.0/24``, ``user:alice`` or ``team:acme``."""

    kind: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a subject. A bare address or range is taken as ``ip:``; an IPv6 address means its /64."""
        text = parse_text(text, MAX_SUBJECT_LENGTH).lstrip("\ufeff")
        if parse_address(text.partition("/")[0]):
            text = f"ip:{text}"
        kind, _colon, value = (piece.strip() for piece in text.partition(":"))
        if not kind or not value or not text.isprintable():
            message = _(
                "%(text)s names no caller. Write one like 203.0.113.5, 203.0.113.0/24, user:alice or team:acme."
            )
            raise InvalidValue(message % {"text": quote(text)})
        if kind.lower() == "ip":
            address = parse_address(value)
            return cls("ip", address.caller if address else canonical_network(value))
        return cls("user" if kind.lower() == "user" else kind, value)

    def __str__(self) -> str:
        return f"{self.kind}:{self.value}"

    @property
    def is_fingerprint(self) -> bool:
        return bool(_FINGERPRINT.fullmatch(self.value))

    @property
    def may_be_secret(self) -> bool:
        """Whether a key's value could be a token or an e-mail address."""
        return "@" in self.value or len(self.value) > _LONGEST_IN_CLEAR

    def ident(self, salt: bytes) -> str:
        """This subject in a store's keys. A user's value must be the primary key."""
        return self.value if self.is_fingerprint else ident(self.kind, self.value, salt)


def ident(kind: str, value: str, salt: bytes) -> str:
    """One key part in a store's keys: short, free of separators, and never a secret in clear."""
    if kind == "ip" or (kind == "user" and _PLAIN_PRIMARY_KEY.fullmatch(value)):
        return f"{kind}:{value}"
    digest = blake2b(f"{kind}\0{value}".encode(errors="surrogatepass"), digest_size=9, key=salt).digest()
    return f"#{urlsafe_b64encode(digest).decode()}"
