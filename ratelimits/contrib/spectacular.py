"""Adds the 429 and the limit headers to each limited operation in drf-spectacular's schema."""

from functools import lru_cache, wraps
from typing import Any

from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ResolvedComponent

from ratelimits.contrib.openapi import document
from ratelimits.utils.urlconf import Endpoint, all_endpoints


def install() -> None:
    """Wrap the method that every schema class inherits, so that a site's own class and hooks need no change."""
    original = AutoSchema.get_operation

    @wraps(original)
    def get_operation(self: Any, *args: Any, **kwargs: Any) -> Any:
        def register(name: str, shape: dict[str, Any]) -> Any:
            component = ResolvedComponent(name, ResolvedComponent.SCHEMA, shape, name)  # type: ignore[no-untyped-call]
            self.registry.register_on_missing(component)
            return component.ref

        operation = original(self, *args, **kwargs)
        if operation and (endpoint := _endpoints(self.registry).get(self.path_regex)):
            document(operation["responses"], endpoint, self.method, "429", register)
        return operation

    AutoSchema.get_operation = get_operation  # type: ignore[method-assign]


@lru_cache(maxsize=1)
def _endpoints(registry: object) -> dict[str, Endpoint]:
    """By their patterns as drf-spectacular joins them. Each schema has a new registry, and so reads them anew."""
    return {"".join(str(part.pattern) for part in each.chain): each for each in reversed(list(all_endpoints()))}
