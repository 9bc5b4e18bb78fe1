"""The rule's form, and the list of locked and failing accounts for support staff."""

from contextlib import suppress
from typing import Any

from django.contrib import admin, messages
from django.contrib.auth import get_user_model
from django.db.models import Q
from django.http import HttpRequest
from django.shortcuts import redirect
from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ratelimits.admin.base import BaseAdmin, never, opens_for_sign_in_log, search_users
from ratelimits.admin.history import HistoryAdmin
from ratelimits.core.decision import as_datetime, whole_seconds
from ratelimits.core.errors import InvalidValue
from ratelimits.lockout import is_on
from ratelimits.lockout.accounts import is_possible, name_accounts
from ratelimits.lockout.counters import all_counters
from ratelimits.models import LockoutRule, SignInCounter
from ratelimits.models.overrides import USER_KEY, find_user
from ratelimits.models.users import by_users
from ratelimits.operations.identity import current_rules, identify, subject_in
from ratelimits.operations.unlocking import unlock_counters, unlock_user
from ratelimits.operations.usage import SIGN_IN_KINDS
from ratelimits.stores.base import StoreError
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import local_key, tenant_suffix, user_key
from ratelimits.utils.times import time_with_zone


def _warn_if_off(request: HttpRequest) -> None:
    if request.method == "GET" and not is_on():
        needs = _(
            "Lockout is off. It needs ratelimits.lockout.LockoutBackend first in AUTHENTICATION_BACKENDS, "
            "and RATELIMITS['ENABLED'] left true."
        )
        messages.warning(request, needs)


class LockoutRuleAdmin(HistoryAdmin):
    """There is always one rule, saved or not, so the list is its form."""

    has_add_permission = has_delete_permission = never

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return self.change_view(request, "1", extra_context=extra_context)

    def change_view(self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None) -> Any:
        _warn_if_off(request)
        context = {"subtitle": None, "show_save_and_continue": False, **(extra_context or {})}
        return super().change_view(request, object_id, form_url, context)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> LockoutRule:
        rule = LockoutRule.current()
        rule.pk = 1
        return rule


class StateFilter(admin.SimpleListFilter):
    title = _("state")
    parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [
            ("locked", _("Locked")),
            ("failing", _("Failed sign-ins, but not locked")),
            ("unknown", _("Names that match no account")),
        ]

    def choices(self, changelist: Any) -> Any:
        first, *others = super().choices(changelist)
        return [{**first, "display": _("All real accounts")}, *others]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if self.value() == "unknown":
            return queryset.filter(user_pk="")
        if not request.GET.get("q"):  # A flood of invented names would bury the accounts.
            queryset = queryset.exclude(user_pk="")
        states = {"locked": Q(locked_until_ms__gt=0), "failing": Q(locked_until_ms=0)}
        return queryset.filter(states.get(self.value() or "", Q()))


class SignInCounterAdmin(BaseAdmin):
    list_title = _("Locked accounts and failed sign-ins")
    row_names = _("account with failed sign-ins"), _("accounts with failed sign-ins")
    list_display = ("who", "what_failed", "failures", "time_left", "last_attempt", "address")
    list_display_links = None
    list_filter = (StateFilter,)
    search_fields = ("last_address",)
    search_help_text = _("A user name or e-mail address or part of one, an IP address, or a request ID.")
    ordering = ("-locked_until_ms", "-last_attempt_ms")
    actions = ("unlock",)
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    has_add_permission = has_change_permission = has_delete_permission = never

    def get_queryset(self, request: HttpRequest) -> Any:
        counters = all_counters().filter(failures__gt=0).exclude(locked_until_ms__range=(1, now_ms()))
        return counters.filter(account__endswith=suffix) if (suffix := tenant_suffix()) else counters

    def prepare_rows(self, rows: list[Any]) -> None:
        found = get_user_model()._base_manager.in_bulk({local_key(each.user_pk) for each in rows} - {"", None})
        users = {user_key(pk): user for pk, user in found.items()}
        for each in rows:
            each.user = users.get(each.user_pk)

    def get_changelist_instance(self, request: Any) -> Any:
        changelist = super().get_changelist_instance(request)
        _warn_if_off(request)
        may_look_up = opens_for_sign_in_log(request) or request.user.has_perm("ratelimits.view_policy")
        for counter in changelist.result_list:
            counter.may_look_up = may_look_up
        return changelist

    def change_view(self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None) -> Any:
        """The list shows all there is."""
        return redirect(f"{self.admin_site.name}:ratelimits_signincounter_changelist")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if not (term := search_term.strip()):
            return queryset, False
        if not is_possible(term):
            return queryset.none(), False
        keys = search_users(term)
        with suppress(InvalidValue):  # The whole name finds its account however many others contain it.
            keys.append(find_user(term).pk)
        with suppress(InvalidValue, StoreError):
            if user := identify(current_rules(), subject_in(term)).user:
                keys.append(user.pk)
        found = by_users(keys) | Q(last_address=term) | Q(account__in=name_accounts(term))
        return queryset.filter(found), False

    def _link(self, counter: Any, subject: str, text: str) -> str:
        """To Look up, if the site has that page and the operator may open it."""
        if counter.may_look_up and text:
            with suppress(NoReverseMatch):
                url = reverse("admin:ratelimits_usage", current_app=self.admin_site.name, query={"q": subject})
                return format_html('<a href="{}">{}</a>', url, text)
        return text

    @admin.display(description=_("last address"), ordering="last_address")
    def address(self, counter: Any) -> str:
        return self._link(counter, f"ip:{counter.last_address}", counter.last_address)

    @admin.display(description=_("account"))
    def who(self, counter: Any) -> str:
        if counter.user is not None:
            return self._link(counter, USER_KEY + counter.user_pk, str(counter.user.get_username()))
        if counter.user_pk and local_key(counter.user_pk) is None:
            return gettext("(a tenant's user, %s)") % str(counter.user_pk)
        return gettext("(deleted account)") if counter.user_pk else gettext("(no such account)")

    @admin.display(description=_("what failed"))
    def what_failed(self, counter: SignInCounter) -> Any:
        return SIGN_IN_KINDS.get(counter.account.partition(":")[0])

    @admin.display(description=_("lock ends in"), ordering="locked_until_ms")
    def time_left(self, counter: SignInCounter) -> str:
        if not counter.locked_until_ms:
            return gettext("Not locked")
        minutes, seconds = divmod(whole_seconds(counter.locked_until_ms - now_ms()), 60)
        return gettext("%(minutes)d min %(seconds)d s") % {"minutes": minutes, "seconds": seconds}

    @admin.display(description=_("last failure"), ordering="last_attempt_ms")
    def last_attempt(self, counter: SignInCounter) -> str:
        return time_with_zone(as_datetime(counter.last_attempt_ms))

    @admin.action(description=_("Unlock the selected accounts"), permissions=["unlock"])
    def unlock(self, request: HttpRequest, queryset: Any) -> None:
        self.prepare_rows(counters := list(queryset))
        chosen = {each.user or each.account: each for each in counters}.values()
        for counter in chosen:
            if counter.user is None:
                unlock_counters(counter.account, operator=request.user)
            else:
                unlock_user(counter.user, request.user)
            # On the user's own History page, which outlives the counter.
            self.log_change(request, counter.user or counter, gettext("Unlocked, and failed sign-ins cleared."))
        message = ngettext("Unlocked %d account.", "Unlocked %d accounts.", len(chosen))
        self.message_user(request, message % len(chosen), messages.SUCCESS)

    def has_unlock_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("ratelimits.unlock_signincounter"))

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_view_permission(request, obj) or self.has_unlock_permission(request)
