import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimits.core.addresses import Network, canonical_network, parse_address
from ratelimits.core.errors import InvalidValue
from ratelimits.core.policies import FIELDS, parse_policy, parse_tier
from ratelimits.core.rates import Rate, parse_rates
from ratelimits.core.routes import Route, RouteTable
from ratelimits.core.subjects import Subject

DAY = 86_400


@pytest.mark.parametrize(
    ("text", "amount", "seconds", "window", "burst"),
    [
        ("5/m", 5, 60, "rolling", None),
        ("5/s", 5, 1, "rolling", None),
        ("5/h", 5, 3600, "rolling", None),
        ("5/d", 5, DAY, "rolling", None),
        ("100/5m", 100, 300, "rolling", None),
        ("100/300", 100, 300, "rolling", None),
        ("60/min", 60, 60, "rolling", None),
        ("60/sec", 60, 1, "rolling", None),
        ("60/minute", 60, 60, "rolling", None),
        ("1000/day", 1000, DAY, "rolling", None),
        ("10 per hour", 10, 3600, "rolling", None),
        ("10 per 2 hours", 10, 7200, "rolling", None),
        (" 10 PER\u00a0Hour ", 10, 3600, "rolling", None),
        ("10 / 15 minutes", 10, 900, "rolling", None),
        ("3/7d rolling", 3, 7 * DAY, "rolling", None),
        ("1200/60s sliding", 1200, 60, "sliding", None),
        ("300/5min FIXED", 300, 300, "fixed", None),
        ("6000/hour calendar", 6000, 3600, "calendar", None),
        ("9/week calendar", 9, 7 * DAY, "calendar", None),
        ("9/month", 9, 30 * DAY, "calendar", None),
        ("9/month rolling", 9, 30 * DAY, "rolling", None),
        ("9/year", 9, 365 * DAY, "rolling", None),
        ("60/min bucket", 60, 60, "bucket", None),
        ("60/min bucket burst 10", 60, 60, "bucket", 10),
        ("1,000/min", 1000, 60, "rolling", None),
        ("1,200,000 per day bucket burst 2,000", 1_200_000, DAY, "bucket", 2000),
        ("5 at once", 5, 0, "at once", None),
        ("1_000_000_000_000/366d", 10**12, 366 * DAY, "rolling", None),
    ],
)
def test_rate_spellings(text, amount, seconds, window, burst):
    rate = Rate.parse(text)
    assert (rate.amount, rate.seconds, rate.window, rate.burst) == (amount, seconds, window, burst)
    assert Rate.parse(str(rate)) == rate


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0/min", "between 1 and"),
        ("-5/min", "between 1 and"),
        ("1000000000001/min", "between 1 and"),
        ("5/fortnight", "not a unit"),
        ("5/ms", "not a unit"),
        ("5/0s", "between 1 second"),
        ("5/367d", "366 days"),
        ("5/", "not a period"),
        ("1.5/min", "whole numbers"),
        ("1,00/min", "misplaced comma"),
        ("0,500/min", "misplaced comma"),
        ("5/s, 1000,000/day", "misplaced comma"),
        ("5/s, 100/300,500/day", "not a rate"),
        ("5/min leaky", "The windows are"),
        ("5/5min calendar", "calendar window needs"),
        ("5/min burst 2", "Only a bucket"),
        ("5/min bucket burst 0", "burst must be"),
        ("5/min, 9/60s", "same period"),
    ],
)
def test_bad_rates_name_the_cause(text, cause):
    with pytest.raises(InvalidValue, match=cause):
        parse_rates(text) if ", " in text else Rate.parse(text)


@pytest.mark.parametrize(
    ("route", "method", "path", "matches"),
    [
        ("/**", "GET", "/", True),
        ("/api/**", "GET", "/api", True),
        ("/api/**", "GET", "/apiary", False),
        ("/login", "POST", "/login/", True),
        ("get, post /a/{id}", "POST", "/a/7", True),
        ("GET /a/{id}", "POST", "/a/7", False),
        ("/a/{id}", "GET", "/a/7/b", False),
        ("/caf%C3%A9", "GET", "/café", True),
    ],
)
def test_routes(route, method, path, matches):
    assert bool(list(RouteTable([(Route.parse(route), 1)]).find([method], [path]))) == matches


@pytest.mark.parametrize("text", ["api/**", "/api/*", "/a/**/b", "/a/<int:pk>", "/a?b=1", "FETCH /a", "/a, /b", ""])
def test_bad_routes(text):
    with pytest.raises(InvalidValue):
        Route.parse(text)


def text_of(*words):
    """Arbitrary text, and text made of the language's own words, which gets further into a parser."""
    junk = st.text(st.characters(), max_size=2)
    return st.text() | st.lists(st.sampled_from([*words, *words, " ", "\0", "\ud800"]) | junk, max_size=8).map("".join)


RATES = text_of("5", "0", "9" * 25, "/", "5/", "per", "min", "month", " bucket", " burst ", "at once", "_", ",", "٣")
ROUTES = text_of("/", "/a", "**", "{id}", "GET ", ",", "view:", "%", "{")
ADDRESSES = text_of("1.2.3.4", "::", "::ffff:", "2001:db8::1", "/", "24", "999", ":80", "[", "]", "%eth0")
SUBJECTS = st.tuples(st.sampled_from(["", "ip:", "IP :", "user:", "team:"]), ADDRESSES).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | RATES | ROUTES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("parse", "texts"),
    [(Rate.parse, RATES), (Route.parse, ROUTES), (Subject.parse, SUBJECTS), (canonical_network, ADDRESSES)],
)
@given(data=st.data())
def test_text_gives_a_value_that_reads_back_or_our_error(parse, texts, data):
    try:
        value = parse(data.draw(texts))
    except InvalidValue as error:
        assert str(error).isprintable() and len(str(error)) < 400
    else:
        assert parse(str(value)) == value


@given(ADDRESSES)
def test_text_gives_an_address_or_none(text):
    address = parse_address(text)
    assert address is None or parse_address(address.text) == address


@given(st.dictionaries(st.sampled_from([*FIELDS, "groups", "priority", "\x1b"]), VALUES, max_size=2))
def test_fields_give_a_policy_that_reads_back_or_faults(fields):
    spec, faults = parse_policy("p", {"limits": ["5/min"]} | fields)
    assert faults or parse_policy("p", spec.to_fields()) == (spec, [])
    assert all(str(fault).isprintable() for fault in (*faults, *parse_tier("t", fields)[1]))


def test_a_network_holds_its_own_family():
    assert not Network.of("::/0").holds(parse_address("203.0.113.5"))
    assert Network.of("::ffff:203.0.113.0/120").holds(parse_address("203.0.113.5"))
