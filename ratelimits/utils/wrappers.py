"""Finding the DRF or Ninja view inside whatever a site has wrapped around it."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

_DEEPEST = 6
_CONTROLLER_ROUTE = "OPERATION_ENDPOINT_KEY"  # django-ninja-extra's route decorators set it on a controller's method.


def api_inside(view: Any, depth: int = 0) -> Any:
    """DRF's view function or Ninja's ``PathView``. None for any other view, and for one that holds several."""
    if hasattr(getattr(view, "cls", None), "check_throttles") or _is_ninjas(view):
        return view
    if issubclass(type(view), type):
        return view.as_view() if hasattr(view, "check_throttles") and not hasattr(view, "get_extra_actions") else None
    if depth > _DEEPEST or hasattr(view, "view_class"):
        return None
    held = [each for each in _held_by(view) if each is not view and (callable(each) or _is_ninjas(each))]
    found = {inner for each in {id(each): each for each in held}.values() if (inner := api_inside(each, depth + 1))}
    return found.pop() if len(found) == 1 else None


def operation_function(view: Any) -> Any:
    """The function that Ninja will call, if the view has been given to one of its decorators, such as ``@api.get``."""
    if operation := getattr(view, "_ninja_operation", None) or getattr(view, "_ratelimits_operation", None):
        return operation.view_func
    if hasattr(view, _CONTROLLER_ROUTE):
        # Wrappers copy the attribute, so the innermost function that has it is the one that the route has kept.
        return operation_function(getattr(view, "__wrapped__", None)) or view
    return None


def _is_ninjas(value: Any) -> bool:
    return any(f"{cls.__module__}.{cls.__name__}" == "ninja.operation.PathView" for cls in type(value).__mro__)


def _held_by(view: Any) -> list[Any]:
    if isinstance(view, partial):
        return [view.func, *view.args, *view.keywords.values()]
    if inspect.ismethod(view):
        return [view.__self__] if _is_ninjas(view.__self__) else []
    if not inspect.isfunction(view):
        return list(getattr(view, "__dict__", {}).values())
    with suppress(ValueError):  # A closure's variable may not have been set.
        variables = inspect.getclosurevars(view)
        # A function that names an API view may do work of its own first. A lambda only passes the request on.
        return [*variables.nonlocals.values(), *(variables.globals.values() if view.__name__ == "<lambda>" else ())]
    return []
