"""Differences between two versions of a row, and the history that keeps them."""

import json
import re
from ast import literal_eval
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from django.db.models import Model
from django.utils.translation import gettext as _

from ratelimits.http.state import current_request
from ratelimits.models import Change
from ratelimits.models.users import key_of
from ratelimits.utils.tenants import tenant_suffix

Values = Mapping[str, Any]

# A line of a `Difference`: a field, its value, and perhaps the value that it got.
_LINE = re.compile(r'^(\w+): ((?:"(?:\\.|[^"\\])*"|[^"])*?)(?: -> (.*))?$', re.MULTILINE)
# An escaped backslash, or an escape of `printable` that JSON does not have.
_ESCAPE = re.compile(r"\\\\|\\x..|\\U.{8}")


def printable(text: str) -> str:
    """Text that cannot steer a terminal or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _show(value: object) -> str:
    return "none" if value is None else printable(json.dumps(value, ensure_ascii=False, default=str))


def _read(shown: str) -> Any:
    """The reverse of `_show`."""
    text = _ESCAPE.sub(lambda escape: json.dumps(literal_eval(f"'{escape[0]}'"))[1:-1], shown)
    return None if text in ("", "none") else json.loads(text)


def recorded_values(change: Change) -> tuple[Values, Values]:
    """The values before and after a change. Of a row that was added or deleted, those that are not defaults."""
    lines = _LINE.findall(change.values)
    first = {key: _read(value) for key, value, _new in lines}
    second = {key: _read(new) for key, _value, new in lines if new}
    return ({}, first) if change.action == Change.Action.ADD else (first, second)


class Difference(NamedTuple):
    """One row before and after a change. A row that does not exist has no values."""

    model: Any
    name: str
    before: Values
    after: Values
    uid: str = ""  # Only a policy has one.

    @property
    def action(self) -> str:
        return Change.Action.ADD if not self.before else Change.Action.CHANGE if self.after else Change.Action.DELETE

    @property
    def kind(self) -> str:
        return str(self.model._meta.verbose_name)

    @property
    def lines(self) -> list[str]:
        before = self.before
        after = self.after
        if not (before and after):
            defaults = {field.name: field.get_default() for field in self.model._meta.fields if field.has_default()}
            return [
                f"{key}: {_show(value)}"
                for key, value in (before or after).items()
                if (value != defaults[key] if key in defaults else value not in (None, "", [], {}))
            ]
        keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        return [f"{key}: {_show(before.get(key))} -> {_show(after.get(key))}" for key in keys]

    @classmethod
    def of(cls, row: Model, before: Values, after: Values) -> Self:
        return cls(type(row), getattr(row, "history_name", None) or str(row), before, after, getattr(row, "uid", ""))

    def __str__(self) -> str:
        titles = {"add": _("Add %(row)s"), "change": _("Change %(row)s"), "delete": _("Delete %(row)s")}
        title = titles[self.action] % {"row": f"{self.kind} {printable(self.name)}".rstrip()}
        return "\n    ".join([title, *self.lines])


def author_key(user: Any) -> str:
    """With no user given, a change that is made while a request is served is the work of whoever sent that."""
    return key_of(user or getattr(current_request.get(), "user", None)) or tenant_suffix()


def record_changes(user: Any, differences: Iterable[tuple[Any, Difference]], *, imported: bool = False) -> None:
    """Keep each difference, which comes with its row's primary key."""
    changes = (
        Change(
            user_pk=author_key(user),
            imported=imported,
            action=each.action,
            kind=str(each.model._meta.model_name),
            object_pk=str(pk),
            uid=each.uid,
            name=each.name[:300],
            values="\n".join(each.lines),
        )
        for pk, each in differences
        if each.before != each.after
    )
    Change.objects.bulk_create(changes, batch_size=500)


def record_change(user: Any, obj: Model, before: Values, after: Values) -> None:
    """``user`` is None for a command. ``before`` is empty for a new row, and ``after`` for one about to be deleted."""
    record_changes(user, [(obj.pk, Difference.of(obj, before, after))])
