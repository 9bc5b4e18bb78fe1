from ratelimits.models.history import Change
from ratelimits.models.overrides import Override
from ratelimits.models.policies import Limit, Policy, Tier
from ratelimits.models.revision import Revision

__all__ = ["Change", "Limit", "Override", "Policy", "Revision", "Tier"]
