from ratelimits.models.counts import Count, DurablePolicy
from ratelimits.models.history import Change
from ratelimits.models.lockout import LockoutRule, SignInCounter
from ratelimits.models.overrides import Override
from ratelimits.models.policies import Limit, Policy, Tier
from ratelimits.models.revision import Revision
from ratelimits.models.sign_ins import SignInEvent
from ratelimits.models.usage import UsageRecord

__all__ = [
    "Change",
    "Count",
    "DurablePolicy",
    "Limit",
    "LockoutRule",
    "Override",
    "Policy",
    "Revision",
    "SignInCounter",
    "SignInEvent",
    "Tier",
    "UsageRecord",
]
