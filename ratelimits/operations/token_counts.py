"""Version 0.2 gave each sign-in token a budget. ``migrate`` moves those counts to the budget of the token's user."""

import sys

from ratelimits.callers.credentials import key_ident, row_ident, sign_in_tables
from ratelimits.models import Policy
from ratelimits.models.overrides import current_salt
from ratelimits.operations.activity import split_key
from ratelimits.stores import get_durable_store, get_store
from ratelimits.stores.base import Store
from ratelimits.stores.moving import move
from ratelimits.utils.tenants import current_schema

_NOTE_SECONDS = 400 * 86_400


def move_token_counts() -> None:
    uids = [uid for uid, per in Policy.objects.values_list("uid", "per") if "api_key" in str(per)]
    for store in {get_store().store, get_durable_store().store}:
        _move_in(store, uids)


def _move_in(store: Store, uids: list[str]) -> None:
    """Reading every token is slow, so a note in the store keeps later runs of ``migrate`` from doing it again."""
    notes = {uid: f"tokens-moved:{current_schema()}:{uid}" for uid in uids}
    due = [uid for uid in uids if store.read([notes[uid]]) == [None]]
    keys = []
    for uid in due:
        found = store.find(f"{uid}:", sys.maxsize) or []
        # A slot is left where it is, for the worker that holds it to release.
        keys += [key for key in found if key.startswith((uid, "warned:")) and f"{uid}:0{{" not in key]
    new_idents = _new_idents({ident for key in keys for ident in split_key(key)[1].split(",")})
    for key in keys:
        for ident in new_idents.keys() & split_key(key)[1].split(","):
            move(key, store, store, new_key=key.replace(ident, new_idents[ident]))
    for uid in due:
        store.edit(notes[uid], lambda _: b"yes", _NOTE_SECONDS)


def _new_idents(in_use: set[str]) -> dict[str, str]:
    """By each of these idents that is a sign-in token's own, the one that stands for the token's user."""
    salt = current_salt()
    found = {}
    for table in sign_in_tables() if in_use else ():
        for token in table.iterator():
            old = row_ident(token, salt)
            if old in in_use and (new := key_ident(token, salt)) != old:
                found[old] = new
    return found
