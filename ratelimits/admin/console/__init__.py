"""The operator's console: pages that the admin of policies carries."""

from ratelimits.admin.console.charts import sparklines
from ratelimits.admin.console.urls import ConsoleMixin

__all__ = ["ConsoleMixin", "sparklines"]
