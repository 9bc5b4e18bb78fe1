"""Primary keys that every worker can work out for itself."""

from hashlib import blake2b


def row_id(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest(), signed=True)
