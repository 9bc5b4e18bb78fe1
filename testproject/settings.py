"""What the example sites have in common. They are for loopback only: the home page gives away working tokens."""

import os
from pathlib import Path
from typing import Any

DEMO_DIR = Path(os.environ.get("DEMO_DIR") or Path(__file__).parent.parent / ".demo").resolve()
DEMO_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)

SECRET_KEY = "only-for-the-example-sites"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework",
    "rest_framework.authtoken",
    "testproject.demo",
    "ratelimits",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "testproject.demo.middleware.name_refusing_policy",
    "ratelimits.middleware.RateLimitMiddleware",
]
REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "rest_framework.authentication.TokenAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_THROTTLE_CLASSES": ["ratelimits.throttling.PolicyThrottle"],
}
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "loggers": {
        "django.request": {"handlers": ["console"], "level": "ERROR"},
        "ratelimits": {"handlers": ["console"], "level": "WARNING"},
    },
}
STATIC_URL = "/static/"
TIME_ZONE = "UTC"


def database(site: str) -> dict[str, Any]:
    path = DEMO_DIR / f"{site}.sqlite3"
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "OPTIONS": {"transaction_mode": "IMMEDIATE"}}


def cache(site: str) -> dict[str, Any]:
    """Redis if ``REDIS_URL`` is set. With Django's default, the counts go to the local store."""
    if url := os.environ.get("REDIS_URL"):
        return {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url, "KEY_PREFIX": site}
    return {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}


def deployment(site: str) -> dict[str, Any]:
    """The part of ``RATELIMITS`` that depends on where the site runs."""
    return {
        "LOCAL_PATH": str(DEMO_DIR / f"{site}-counts.sqlite3"),
        "TRUSTED_PROXY_COUNT": int(os.environ.get("TRUSTED_PROXY_COUNT") or 0),
    }
