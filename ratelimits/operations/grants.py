"""Adding to one budget's limit until its period ends."""

from typing import Any

from asgiref.sync import sync_to_async
from django.utils.translation import gettext as _

from ratelimits.callers.caller import Caller
from ratelimits.callers.plans import UNKNOWN_PLAN
from ratelimits.callers.readable import readable_values
from ratelimits.core.errors import InvalidValue
from ratelimits.core.ledger import calendar_end
from ratelimits.core.orders import Action, Window
from ratelimits.core.policies import parse_text
from ratelimits.core.rates import MAX_AMOUNT
from ratelimits.core.subjects import MAX_SUBJECT_LENGTH
from ratelimits.engine.charges import Charges
from ratelimits.engine.evaluator import Applies, from_billing_day, plans_for, terms
from ratelimits.engine.limiter import get_limiter
from ratelimits.engine.record_rows import as_stored
from ratelimits.exceptions import PolicyMissing
from ratelimits.models import Override
from ratelimits.models.revision import one_change
from ratelimits.operations.activity import stored_name
from ratelimits.operations.history import record_change
from ratelimits.rules.cache import get_rules
from ratelimits.rules.overrides import GRANT
from ratelimits.rules.policies import LivePolicy
from ratelimits.utils.clock import now_ms
from ratelimits.utils.tenants import current_schema, tenant_suffix, use_schema


def grant(policy: str, *, key: Any = None, amount: int, id: object = None, reason: str = "") -> bool:
    """Raise the customer's longest limit until its period ends. Returns False if the ``id`` has been granted before."""
    rules = get_rules()
    if not rules.enabled:
        return False
    if policy not in rules.policies:
        raise PolicyMissing(policy)
    found = rules.policies[policy]
    caller = Caller(rules)
    caller.supply_key(policy, found.spec.per, key)
    return add_grant(found, caller, caller.key(found) or "", amount, id, reason) is not None


agrant = sync_to_async(grant)


def add_grant(
    policy: LivePolicy, caller: Caller, idents: str, amount: int, grant_id: object, reason: str
) -> Override | None:
    """Save a grant for the budget with these idents, unless the policy has one with this id."""
    if type(amount) is not int or not 1 <= amount <= MAX_AMOUNT:
        raise InvalidValue(_("The amount must be a whole number between 1 and %s.") % f"{MAX_AMOUNT:,}")
    new = Override(action=GRANT, policy_id=abs(policy.pk), idents=idents, amount=amount, reason=parse_text(reason, 500))
    if grant_id is not None:
        suffix = tenant_suffix()  # Each tenant may have an order 1.
        text = parse_text(str(grant_id), 200 - len(suffix))
        if not text:
            raise InvalidValue(_("A grant's id must not be empty."))
        new.grant_id = text + suffix
    new.subject = stored_name(policy, idents, dict(readable_values(caller)))[:MAX_SUBJECT_LENGTH]
    new.expires_at = as_stored(_period_end(policy, caller, idents))

    # A policy that tenants share has a negative key, and its grants are beside it. Workers that race take turns here.
    with use_schema("" if policy.pk < 0 else current_schema()), one_change():
        if new.grant_id and Override.objects.filter(policy=new.policy_id, grant_id=new.grant_id).exists():
            return None
        new.save()
        record_change(None, new, {}, new.history_values())
    return new


def _period_end(policy: LivePolicy, caller: Caller, idents: str) -> int:
    """A window that has no present period gets a whole one from now."""
    plans = plans_for(policy, caller, idents)
    if any(plan is UNKNOWN_PLAN for plan in plans):
        raise InvalidValue(_("Nothing was added: the customer's plan, and so their period, cannot be found."))
    # A customer who is blocked or unlimited may not stay so for the whole period.
    held = terms(policy, caller, idents)
    limit = held.longest or from_billing_day(policy.ordinary_terms, plans).longest
    if limit is None:
        raise InvalidValue(_("The policy %s has no limit with a period to add to.") % policy.name)
    order = limit.order
    if order.window is Window.CALENDAR:
        return calendar_end(order.period, order.anchor, now_ms())
    if order.window is Window.FIXED:
        peek = Charges(Caller(caller.rules), [Applies(policy, idents, held._replace(limits=(limit,)))], 0, Action.PEEK)
        get_limiter().read(peek)
        for budget in peek.budgets:
            if budget.verdict.used:
                return budget.verdict.reset_at
    return now_ms() + order.period
