from io import StringIO

import pytest
from django.core.management import call_command

from ratelimits.utils import urlconf as endpoints


@pytest.fixture(autouse=True)
def _site(settings):
    settings.ROOT_URLCONF = "tests.policies.urls"
    settings.RATELIMITS = {
        "KEYS": {"team": "tests.policies.urls.team"},
        "COSTS": {"names": "tests.policies.urls.names"},
    }
    # The decorators of other test modules' views have named policies too.
    others = dict(endpoints.decorated)
    endpoints.decorated.clear()
    yield
    endpoints.decorated.clear()
    endpoints.decorated.update(others)


@pytest.fixture
def command():
    def run(*arguments):
        call_command("ratelimits", *map(str, arguments), stdout=(out := StringIO()))
        return out.getvalue()

    return run
