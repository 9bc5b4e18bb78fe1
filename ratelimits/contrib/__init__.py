"""Integrations with other packages. None is imported unless the site uses that package."""
