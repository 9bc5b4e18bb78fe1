from datetime import UTC, datetime

import pytest
from freezegun import freeze_time

from tests.catalogues.kit import START


@pytest.fixture
def clock():
    with freeze_time(datetime.fromtimestamp(START, UTC), ignore=["_pytest.timing"]) as frozen:
        yield frozen
