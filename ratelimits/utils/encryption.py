"""Keeping a value from those who can read or write the cache but do not have ``SECRET_KEY``.

Django can sign but not encrypt. This is the SIV construction: the signature is also the key stream's nonce.
"""

from hashlib import shake_256

from django.utils.crypto import constant_time_compare, salted_hmac

_SIGNATURE_BYTES = 32


def _sign(value: bytes, secret: str | bytes) -> bytes:
    return salted_hmac("ratelimits.encryption.signature", value, secret, algorithm="sha256").digest()


def _xor_with_key_stream(value: bytes, signature: bytes, secret: str | bytes) -> bytes:
    key = salted_hmac("ratelimits.encryption.key", signature, secret, algorithm="sha256").digest()
    stream = shake_256(key).digest(len(value))
    return (int.from_bytes(value) ^ int.from_bytes(stream)).to_bytes(len(value))


def encrypt(value: bytes, secret: str | bytes) -> bytes:
    signature = _sign(value, secret)
    return signature + _xor_with_key_stream(value, signature, secret)


def decrypt(encrypted: bytes, secret: str | bytes) -> bytes:
    """Raises `ValueError` unless `encrypt` made this with the same secret."""
    signature = encrypted[:_SIGNATURE_BYTES]
    value = _xor_with_key_stream(encrypted[_SIGNATURE_BYTES:], signature, secret)
    if not constant_time_compare(signature, _sign(value, secret)):
        raise ValueError("The value was changed, or encrypted with another secret.")
    return value
