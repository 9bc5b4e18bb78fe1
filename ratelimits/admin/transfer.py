"""Importing and exporting the policy file in the admin."""

from contextlib import nullcontext
from hashlib import sha256
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth import get_permission_codename
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import BaseAdmin
from ratelimits.core.errors import InvalidValue
from ratelimits.models.revision import one_change
from ratelimits.operations.history import Difference
from ratelimits.operations.import_effects import import_effects
from ratelimits.operations.policy_file import export_policies, plan_import, read_text
from ratelimits.operations.scaffold import starter_file

_OTHER_FIELDS = 1000  # Bytes.


class ImportForm(forms.Form):
    file = forms.FileField(
        label=_("File"), required=False, help_text=_("A policy file (TOML), such as one that Export has written.")
    )
    text = forms.CharField(
        label=_("Or paste it here"),
        required=False,
        strip=False,
        widget=forms.Textarea({"rows": 18, "class": "vLargeTextField ratelimits-file", "spellcheck": "false"}),
        help_text=_("Nothing changes until you have seen the preview and applied it."),
    )
    prune = forms.BooleanField(
        label=_("Delete the rest"),
        required=False,
        help_text=_("Also delete the policies and tiers that are not in the file. The preview lists them first."),
    )

    def file_text(self: Any) -> str:
        """What was uploaded, or else what was pasted."""
        text: str = self.cleaned_data["text"]
        if file := self.cleaned_data["file"]:
            # The text comes back in a field of the preview's form, where a line end may take two bytes.
            text = read_text(file)
            most = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
            if most and file.size + text.count("\n") + _OTHER_FIELDS > most:
                raise InvalidValue(gettext("This file is too large for a form. Use manage.py ratelimits import."))
            self.data["text"] = text
        if not text.strip():
            raise InvalidValue(gettext("Choose a file, or paste its text."))
        return text


def preview(request: Any, differences: list[Difference], effects: list[str]) -> dict[str, Any]:
    """What ``difference.html`` shows. Apply sends the digest, so that only what the operator has seen is applied."""
    needed = {get_permission_codename(str(each.action), each.model._meta) for each in differences}
    if lacking := sorted(name for name in needed if not request.user.has_perm(f"ratelimits.{name}")):
        raise InvalidValue(gettext("This needs permissions that you lack: %s.") % ", ".join(lacking))
    digest = sha256("\n".join([*map(str, differences), *effects]).encode()).hexdigest()
    applied = request.POST.get("apply")
    is_second_click = applied and not differences
    is_confirmed = applied == digest or is_second_click
    return {
        "differences": differences,
        "effects": effects,
        "digest": digest,
        "stale": applied,
        "confirmed": is_confirmed,
    }


class TransferMixin(BaseAdmin):
    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view
        return [
            path("import/", view(self.import_view), name="ratelimits_policy_import"),
            path("export/", view(self.export_view), name="ratelimits_policy_export"),
            *super().get_urls(),
        ]

    def export_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        headers = {"Content-Disposition": 'attachment; filename="policies.toml"'}
        return HttpResponse(export_policies(), "application/toml; charset=utf-8", headers=headers)

    def import_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        form = ImportForm(initial={"text": starter_file() if "starter" in request.GET else ""})
        context: dict[str, Any] = {}
        if request.method == "POST":
            form = ImportForm(request.POST.copy(), request.FILES)
        if form.is_valid():
            try:
                with one_change() if "apply" in request.POST else nullcontext():
                    plan = plan_import(form.file_text(), prune=form.cleaned_data["prune"])
                    context = preview(request, plan.differences, import_effects(plan))
                    if context["confirmed"]:
                        plan.save(request.user)
                        return self._imported(request, len(plan.differences))
            except InvalidValue as error:
                context = {"faults": str(error).split("\n")}
        return self.own_page(request, "import.html", gettext("Import policies"), context | {"form": form})

    def _imported(self, request: HttpRequest, count: int) -> HttpResponse:
        message = ngettext("Imported: %d change.", "Imported: %d changes.", count) % count
        messages.success(request, message if count else gettext("The file has already been imported."))
        return redirect(f"{self.admin_site.name}:ratelimits_policy_changelist")
