"""A three-way merge of a form: as it was opened, as it was posted, and as it would open now."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from django import forms
from django.core import signing
from django.http import QueryDict
from django.utils.text import capfirst

OPENED = "_opened"  # The hidden field.

Fields = Mapping[str, list[str]]  # What a browser would post for each field.


class Page(NamedTuple):
    """What a change page holds."""

    fields: Fields
    rows: Mapping[str, Mapping[str, Fields]]  # By an inline's prefix, and then by primary key.
    values: Mapping[str, Any]  # As the history words them.

    @staticmethod
    def of(form: Any, formsets: Iterable[Any], values: Mapping[str, Any] | None = None) -> "Page":
        rows = {each.prefix: {_key(row): _fields(row) for row in _kept(each)} for each in formsets}
        return Page(_fields(form), rows, values or {})

    def holds_the_same(self, other: "Page") -> bool:
        return self.fields == other.fields and all(
            list(rows.values()) == list(other.rows[prefix].values()) for prefix, rows in self.rows.items()
        )

    def sign(self, obj: Any) -> str:
        return signing.dumps(self, salt=_salt(obj), compress=True)

    @staticmethod
    def unsign(text: str, obj: Any) -> "Page":
        try:
            return Page(*signing.loads(text, salt=_salt(obj)))
        except signing.BadSignature:  # SECRET_KEY has changed. Whatever differs from the row is then a clash.
            return NOTHING


NOTHING = Page({}, {}, {})


def merge(posted: QueryDict, form: Any, formsets: list[Any], opened: Page, now: Page) -> tuple[QueryDict, list[str]]:
    """The POST with the new values in what the operator did not touch, and the labels of what both sides changed."""
    data = posted.copy()
    fields, clashes = _merge_fields(opened.fields, typed := _fields(form), now.fields)
    for name, texts in fields.items():
        if texts == typed[name]:
            continue
        if isinstance(form.fields[name].widget, forms.MultiWidget):
            for suffix, text in zip(form.fields[name].widget.widgets_names, texts, strict=True):
                data[name + suffix] = text
        else:
            data.setlist(name, texts)
    labels = [str(form[name].label) for name in clashes]
    for formset in formsets:
        if _merge_rows(data, formset, opened.rows.get(formset.prefix, {}), now.rows.get(formset.prefix, {})):
            labels.append(str(capfirst(formset.model._meta.verbose_name_plural)))
    return data, labels


def _merge_fields(opened: Fields, typed: Fields, now: Fields) -> tuple[Fields, list[str]]:
    merged = {name: now[name] if texts == opened.get(name) else texts for name, texts in typed.items()}
    return merged, [name for name, texts in now.items() if texts not in (opened.get(name), merged[name])]


def _merge_rows(data: QueryDict, formset: Any, opened: Mapping[str, Fields], now: Mapping[str, Fields]) -> bool:
    """Write the inline anew: the rows that there are now, and then those to add. Returns whether any clashed."""
    rows = {pk: {**fields, "id": [pk]} for pk, fields in now.items()}
    unseen = {pk: fields for pk, fields in now.items() if pk not in opened}
    added, clashed = [], False
    for row in formset.forms:
        pk, typed, deleted = _key(row), _fields(row), row["DELETE"].data
        before = opened.get(pk, {})
        if before and pk not in now:
            alike = (key for key, new in unseen.items() if all(new[n] == before[n] for n in formset.natural_key))
            pk = next(alike, pk)
        if pk in now:
            unseen.pop(pk, None)
            fields, clashes = _merge_fields(before, typed, now[pk])
            rows[pk] |= {**fields, "DELETE": ["on"] if deleted else []}
            clashed |= now[pk] != before if deleted else bool(clashes)
        elif not deleted and typed != before and typed not in unseen.values():
            added.append(typed)
            clashed |= bool(before)  # It was edited here, and deleted meanwhile.
    prefix = formset.prefix
    for name in [name for name in data if re.match(rf"{prefix}-\d", name)]:
        del data[name]
    for number, fields in enumerate([*rows.values(), *added]):
        for name, texts in fields.items():
            data.setlist(f"{prefix}-{number}-{name}", texts)
    data[f"{prefix}-INITIAL_FORMS"] = str(len(rows))
    data[f"{prefix}-TOTAL_FORMS"] = str(len(rows) + len(added))
    return clashed


def _salt(obj: Any) -> str:
    return f"ratelimits.admin:{obj._meta.label}:{obj.pk}"


def _key(row: Any) -> str:
    return str(row["id"].value() or row.prefix)


def _kept(formset: Any) -> list[Any]:
    return [row for row in (formset.forms if formset.is_bound else formset.initial_forms) if not row["DELETE"].value()]


def _fields(form: Any) -> Fields:
    return {field.name: _texts(field) for field in form.visible_fields() if field.name != "DELETE"}


def _texts(field: Any) -> list[str]:
    """One spelling for a value that came from the database and for the same value posted back."""
    widget, value = field.field.widget, field.data if field.form.is_bound else field.value()
    if isinstance(widget, forms.MultiWidget):
        parts: Any = value if isinstance(value, list) else widget.decompress(value)
        return [str(each.format_value(part) or "") for each, part in zip(widget.widgets, parts, strict=True)]
    if isinstance(widget, forms.Select) and isinstance(value, bool):  # Unlike a checkbox, it posts False.
        return [str(value)]
    items = [item for item in (value if isinstance(value, list) else [value]) if item is not None and item is not False]
    return sorted(filter(None, (str(item).replace("\r\n", "\n").strip() for item in items)))
