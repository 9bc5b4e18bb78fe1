"""Settings under which a slot's lease is seconds long."""

from tests.settings import *  # noqa: F403
from tests.support.internals import shorten_leases

shorten_leases(4)
