"""Which tests are ``slow``, and so are left out of ``make test``. CONTRIBUTING.md has the rules in words."""

from collections import defaultdict
from itertools import combinations

import pytest

# Each of these fixtures needs a program other than redis-server.
OTHER_PROGRAMS = {"postgres", "mariadb", "memcached", "chromium", "certificate", "brackets"}


def mark_slow(items):
    cases = defaultdict(list)
    for item in items:
        if is_slow(item):
            item.add_marker(pytest.mark.slow)
        else:
            cases[item.parent, item.originalname].append(item)
    for matrix in cases.values():
        for item in spare_cases(matrix):
            item.add_marker(pytest.mark.slow)


def is_slow(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "slow" in markers or "skipif" in markers:
        return True
    if "live" in markers and "quick" not in markers:
        return True
    if parameters(item).get("seed", 0) != 0:
        return True
    return not OTHER_PROGRAMS.isdisjoint(fixtures(item))


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def fixtures(item):
    """Those that the test uses, and those that its parameters may name for ``getfixturevalue``."""
    names = list(item.fixturenames)
    for value in parameters(item).values():
        if isinstance(value, str):
            names += value.split()
    return names


def spare_cases(matrix):
    """The cases of one test that are left once the others have every pair of values, or with two axes every value."""
    missing = {item: combinations_in(item) for item in matrix}
    while missing:
        best = max(missing, key=lambda item: len(missing[item]))
        covered = missing[best]
        if not covered:
            break
        missing = {item: rest - covered for item, rest in missing.items() if item is not best}
    return list(missing)


def combinations_in(item):
    values = axes(item)
    if len(values) < 2:
        return {item}
    return set(combinations(values, 2 if len(values) > 2 else 1))


def axes(item):
    """The case's value for each ``parametrize`` mark and each fixture with ``params``. A table's row is one value."""
    axis_of = {}
    for marker in item.iter_markers("parametrize"):
        names = marker.args[0]
        if not isinstance(names, str):
            axis_of |= dict.fromkeys(names, names[0])
    rows = defaultdict(tuple)
    for name, value in parameters(item).items():
        if name != "seed":
            rows[axis_of.get(name, name)] += (id(value),)  # Not every value can be hashed.
    return list(rows.items())
