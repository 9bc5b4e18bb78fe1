"""A site with three packages of API keys and tokens. The other tests show that we work without them."""

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "rest_framework_api_key", "oauth2_provider", "knox", "tests.support.keys_site"]
