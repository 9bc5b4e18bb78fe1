"""Settings under which a slot's lease is seconds long."""

from ratelimits.core import orders
from tests.settings import *  # noqa: F403

orders.LEASE = 4000
