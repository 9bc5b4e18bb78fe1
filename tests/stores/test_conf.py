"""The ``RATELIMITS`` setting."""

from pathlib import Path

import pytest
from django.core.exceptions import ImproperlyConfigured

from ratelimits.conf import Conf, get_conf, has_middleware, read_settings
from ratelimits.middleware import RateLimitMiddleware
from ratelimits.stores.config import local_store
from tests.support.stores import open_store


class Subclass(RateLimitMiddleware):
    pass


def test_the_setting_is_optional_and_none_means_unset(settings):
    assert get_conf() == Conf()
    settings.RATELIMITS = dict.fromkeys(["CACHE", "CLUSTER", "LOCAL_PATH", "TIER", "FIND_ACCOUNT"])
    assert get_conf() == Conf()


def test_values_are_read_again_when_the_setting_changes(settings):
    assert get_conf().enabled
    settings.RATELIMITS = {"ENABLED": False, "LOCAL_PATH": Path("/a/b"), "TIMEOUT": 2, "KEYS": {"team": "builtins.id"}}
    assert get_conf() == Conf(enabled=False, local_path="/a/b", timeout=2, keys={"team": id})


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("ENABLED", "false", "True or False"),
        ("CACHE", "redis", "one of default"),
        ("CLUSTER", "127.0.0.1:7000", "redis:// URL"),
        ("CLUSTER", "redis://:secret@127.0.0.1:port", "redis:// URL"),
        ("CLUSTER", "redis://127.0.0.1:7000/3", "database 0"),
        ("LOCAL_PATH", "", "path of a file"),
        ("LOCAL_PATH", "a\0b", "path of a file"),
        ("LOCAL_PATH", "/", "path of a file"),
        ("TIMEOUT", 0, "above 0"),
        ("TIMEOUT", 250, "at most 60"),
        ("TIMEOUT", "0.25", "number of seconds"),
        ("TIMEOUT", float("nan"), "number of seconds"),
        ("TRUSTED_PROXY_COUNT", True, "whole number"),
        ("TRUSTED_PROXY_COUNT", -1, "whole number"),
        ("TRUSTED_PROXIES", "10.0.0.0/8", "a list"),
        ("TRUSTED_PROXIES", ["10.0.0.0/99"], "not an address"),
        ("KEYS", ["builtins.id"], "a dict"),
        ("KEYS", {"ip": "builtins.id"}, "built-in key part"),
        ("KEYS", {"team": id}, "a dotted path"),
        ("COSTS", {"size": "builtins.absent"}, "cannot be imported"),
        ("TIER", "asyncio.sleep", "is async"),
        ("FIND_ACCOUNT", "math.pi", "function or class"),
        ("RESPONDERS", {1: "builtins.id"}, "a dict of routes"),
        ("TIMEOUTS", 1, "Did you mean TIMEOUT?"),
        ("timeout", 1, "Did you mean TIMEOUT?"),
        (7, 1, "The keys are: ENABLED"),
    ],
)
def test_a_bad_value_is_named_with_how_to_mend_it(settings, key, value, advice):
    settings.RATELIMITS = {key: value}
    conf, [problem] = read_settings()
    assert (conf, str(key) in problem, advice in problem, "secret" in problem) == (Conf(), True, True, False)


def test_every_fault_is_reported_at_once(settings):
    settings.RATELIMITS = {"ENABLED": 1, "TIMEOUT": None}
    with pytest.raises(ImproperlyConfigured, match=r"ENABLED.*TIMEOUT"):
        get_conf()
    settings.RATELIMITS = []
    assert read_settings()[1] == ["RATELIMITS must be a dict."]


def test_a_subclass_of_the_middleware_counts_as_the_middleware(settings):
    settings.MIDDLEWARE = ["absent.Middleware"]
    assert not has_middleware()
    settings.MIDDLEWARE = [f"{__name__}.Subclass"]
    assert has_middleware()


def test_a_default_cache_that_is_not_shared_leaves_the_counts_to_the_database():
    assert open_store() is None
    assert not open_store(CACHE="default").shared


def test_a_home_folder_in_the_local_path_is_expanded(settings):
    settings.RATELIMITS = {"LOCAL_PATH": "~/counts"}
    assert local_store(get_conf()).path == Path.home() / "counts"
