from testproject.settings import *  # noqa: F403
from testproject.settings import cache, database, deployment

DEMO_SITE = "monitoring"
ROOT_URLCONF = "testproject.monitoring.urls"
SESSION_COOKIE_NAME = "monitoring"  # Browsers share cookies between ports.
DATABASES = {"default": database(DEMO_SITE)}
CACHES = {"default": cache(DEMO_SITE)}
TOKEN_PAUSE = 0.02  # Seconds that the mock model takes for each token.

RATELIMITS = deployment(DEMO_SITE) | {
    "KEYS": {
        "team": "testproject.monitoring.keys.team",
        "pending_account": "testproject.monitoring.keys.pending_account",
    },
    "COSTS": {"estimate": "testproject.monitoring.metering.estimate"},
    "PLANS": {"team": "testproject.monitoring.metering.plan"},
    "RESPONDERS": {
        "/ai/**": "ratelimits.responses.Responder",  # It says what is left of the quota, and when there is more.
        "/**": "ratelimits.responses.LaravelResponder",
    },
}
