from testproject.settings import *  # noqa: F403
from testproject.settings import cache, database, deployment

DEMO_SITE = "controlpanel"
ROOT_URLCONF = "testproject.controlpanel.urls"
SESSION_COOKIE_NAME = "controlpanel"  # Browsers share cookies between ports.
STREAM_PAUSE = 0.5  # Seconds between the lines of a stream.
DATABASES = {"default": database(DEMO_SITE)}
CACHES = {"default": cache(DEMO_SITE)}

AUTHENTICATION_BACKENDS = ["ratelimits.lockout.LockoutBackend", "django.contrib.auth.backends.ModelBackend"]
RATELIMITS = deployment(DEMO_SITE)
