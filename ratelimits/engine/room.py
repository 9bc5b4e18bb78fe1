"""Which addresses are far from their limits.

An address is checked before authentication so that a flood loads no user. For one that is far from its limits, that
check can join the one after authentication, which saves a call to the store.
"""

from ratelimits.engine.charges import Charges

FAR = 32  # Requests left.
_MOST_REMEMBERED = 10_000


class AddressesWithRoom(set[object]):
    """Each item is the policies that are checked before authentication, and an address."""

    def note(self, item: object, charges: Charges) -> None:
        left = [0 if budget.refused else budget.remaining for budget in charges.budgets if not budget.order.stage]
        if left and min(left) < FAR:
            self.discard(item)
        elif left:
            if len(self) >= _MOST_REMEMBERED:
                self.clear()
            self.add(item)
