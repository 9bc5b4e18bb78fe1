"""Who is calling: the address, the user, and the values that pick a budget."""

from ratelimits.callers.addresses import client_address

__all__ = ["client_address"]
