"""Playing access logs against policies, and choosing policies from them."""
