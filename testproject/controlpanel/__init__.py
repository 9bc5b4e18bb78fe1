"""A hosting control panel: policies that views name, slots, plugins and lockout."""
