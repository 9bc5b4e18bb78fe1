"""``ratelimits replay``: reading logs, and the verdicts on them."""

import bz2
import gzip
import json
import random
from io import BufferedReader, BytesIO, StringIO, TextIOWrapper
from unittest.mock import patch

import pytest
from django.core.management import CommandError, call_command
from django.utils import translation

from ratelimits import peek
from ratelimits.models import Policy
from ratelimits.signals import budget_low
from tests.helpers import make_policy
from tests.support.commands import command, run
from tests.support.logs import ANN, BOB, START, line

pytestmark = pytest.mark.usefixtures("site")


@pytest.fixture
def log(tmp_path):
    def write(content, name="access.log"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else "".join(content).encode())
        return path

    return write


@pytest.fixture
def everything(db):
    make_policy("p", "2/min", routes=["/**"], per=["ip"])


def replay(*arguments):
    return json.loads(command("replay", "--json", *arguments))


def refused(*arguments):
    return {each["caller"]: each["refused"] for each in replay(*arguments)["policies"]["p"]["callers"]}


def test_the_report_says_who_was_refused_and_when_and_who_came_near(log):
    make_policy("p", "3/min", "100/hour", routes=["/plain"], per=["ip"], mode="shadow")
    make_policy("off", "1/min", routes=["/**"], mode="off")
    path = log(
        [*(line(second) for second in (0, 1, 2, 3, 59, 60)), line(61, BOB), line(62, BOB), line(63, path="/api")]
    )
    first, last = "2030-01-01T12:00:03Z", "2030-01-01T12:00:59Z"
    policy = {
        "limits": ["3/min", "100/hour"],
        "allowed": 6,
        "refused": 2,
        "callers_refused": 1,
        "callers_banned": 0,
        "callers": [{"caller": ANN, "refused": 2, "bans": 0, "route": "GET /plain", "first": first, "last": last}],
        "nearest": [{"caller": BOB, "used": 2, "limit": "3/min", "at": "2030-01-01T12:01:02Z"}],
        "notes": [],
    }
    assert replay(path) == {"requests": 9, "skipped": 0, "refused": 2, "notes": [], "policies": {"p": policy}}
    text = run("replay", path)
    assert "p 3/min, 100/hour 6 2 1" in text
    assert f"{ANN} 2 2030-01-01 12:00:03 UTC 2030-01-01 12:00:59 UTC GET /plain" in text
    assert f"{BOB} 2 3/min 2030-01-01 12:01:02 UTC" in text


def test_a_file_replaces_the_live_policies_and_nothing_live_changes(log, everything, client, clock):
    client.get("/plain", REMOTE_ADDR=ANN)
    before, path = run("activity"), log([line()] * 5)
    file = log('[policies.q]\nroutes = ["/**"]\nlimits = ["4/min"]', "limits.toml")
    assert {name: each["refused"] for name, each in replay(path, "--policies", file)["policies"].items()} == {"q": 1}
    assert refused(path) == {ANN: 3}
    assert (peek("p", key=ANN).remaining, run("activity"), Policy.objects.count()) == (1, before, 1)


def test_it_works_while_limits_are_turned_off(log, everything, configure):
    configure(ENABLED=False)
    assert refused(log([line()] * 3)) == {ANN: 1}


def test_overrides_hold_for_a_file_too(log, everything):
    command("override", f"ip:{ANN}", "--exempt", "--policy", "p")
    command("override", f"ip:{BOB}", "--block")
    file = log('[policies.p]\nroutes = ["/**"]\nlimits = ["1/min"]', "limits.toml")
    report = replay(log([line(), line(0, BOB), line(0, "192.0.2.3")] * 3), "--policies", file)
    assert [each["caller"] for each in report["policies"]["p"]["callers"]] == ["192.0.2.3"]
    assert (report["refused"], report["notes"]) == (5, ["Blocked by an override: 3."])


@pytest.mark.parametrize("seed", range(4))
def test_the_verdicts_are_those_of_the_same_requests_live(log, client, clock, settings, seed):
    settings.MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware", *settings.MIDDLEWARE]
    make_policy("site", "12/min", "100/hour fixed", routes=["/**"], exclude=["/health"], per=["ip"])
    make_policy("named", "3/min bucket")
    make_policy("console", "2/min sliding", routes=["/vps/{id}/console"], per=["url:id"])
    make_policy("orders", "2/min", routes=["/orders/{id}"], per=["ip", "route"], count_refused=True)
    make_policy("failures", "2/min calendar", routes=["view:plain"], counts="failures")
    make_policy("query", "1/min", routes=["POST /api"], per=["query:q"])
    make_policy("rest", "4/min", routes=["/api", "/scope"], replaced_by=["named"], who="anonymous")
    make_policy("scan", "2/min", routes=["/**"], per=["ip"], counts="failures", statuses=[404], ban=["5s", "20s"])
    make_policy("made", "3/min", routes=["/plain", "/missing"], counts="successes", count_refused=True)
    paths = ["/plain", "/plain?status=404", "/health", "/function", "/scope", "/missing", "/welcome", "/fr/orders/123/"]
    paths += ["/en/orders/0456/", "/vps/123/console", "/vps/0123/console", "/vps/456/console", "/api?q=a", "/api?q=b"]
    dice, lines, live, second = random.Random(seed), [], 0, 0
    for _ in range(400):
        second += (wait := dice.choice([0, 0, 1, 3]))
        clock.tick(wait)
        address, path = dice.choice([ANN, BOB, "2001:db8::1", "2001:db8::2"]), dice.choice(paths)
        with translation.override("en"):  # The middleware leaves its language active.
            response = client.generic(method := dice.choice(["GET", "HEAD", "POST"]), path, REMOTE_ADDR=address)
        lines.append(line(second, address, path, response.status_code, method))
        live += response.status_code == 429
    report = replay(log(lines))
    assert report["refused"] == live > 50
    activity = run("activity")
    for name, each in report["policies"].items():
        assert f"\n{name} enforce {each['allowed']} {each['refused']} " in activity


def test_ids_that_a_route_spells_out_are_told_apart(log):
    make_policy("p", "1/min", routes=["/vps/500/console"])
    assert refused(log(line(path=f"/vps/{id}/console") for id in (400, 500, 600, 500, 700))) == {ANN: 1}


@pytest.mark.parametrize(("counts", "expected"), [("successes", 4), ("failures", 3), ("bad_credentials", 1)])
def test_outcomes_follow_the_logged_status(log, counts, expected):
    make_policy("p", "2/min", routes=["/**"], per=["ip"], counts=counts)
    assert refused(log(line(status=status) for status in (200, 404, 302, 401, 500, 401, 200))) == {ANN: expected}


def test_a_ban_for_listed_statuses_runs_on_the_logs_clock(log):
    make_policy("p", "2/min", routes=["/**"], per=["ip"], counts="failures", statuses=[404], ban="10min, 1h")
    sent = [(0, 401), (1, 401), (2, 401), (3, 404), (4, 404), (5, 404), (300, 200), (700, 200)]
    sent += [(701, 404), (702, 404), (703, 200), (4302, 200), (4303, 200)]
    path = log(line(second, status=status) for second, status in sent)
    policy = replay(path)["policies"]["p"]
    assert (policy["callers_banned"], policy["callers"][0]["bans"], policy["refused"]) == (1, 2, 4)
    assert f"p: banned most, of 1 in all\nCALLER BANS\n{ANN} 2" in run("replay", path)


@pytest.mark.parametrize(
    ("fields", "expected", "note"),
    [
        ({}, 1, "taken as anonymous"),
        ({"per": ["user"]}, 0, "counted nobody"),
        ({"who": "api_key"}, 0, "counted nobody"),
        ({"per": ["broken", "body:email", "header:x"]}, 1, "body:email, broken, header:x, so the address"),
        ({"per": ["ip"], "cost": "broken"}, 1, "each request cost 1"),
        ({"per": ["ip"], "tiers": {"pro": ["9/min"]}}, 1, "the ordinary limits"),
        ({"per": ["ip"], "limits": ["1 at once"]}, 0, "slots refused nobody"),
    ],
)
def test_it_says_what_a_log_cannot_tell_and_calls_none_of_the_sites_code(
    log, configure, caplog, fields, expected, note
):
    configure(TIER="tests.support.views.broken")
    make_policy("p", "2/min", routes=["/**"], **fields)
    path = log([line(), line(0, BOB), line(), line()])
    assert replay(path)["policies"]["p"]["refused"] == expected
    assert note in command("replay", path)
    assert not caplog.records


def test_no_signal_is_sent_and_no_plan_is_looked_up(log, configure, caplog):
    configure(PLANS={"team": "tests.support.views.broken"})
    make_policy("p", "2/month", routes=["/**"], per=["team"], counts="successes", warn_at=50)
    sent = []
    budget_low.connect(receiver := lambda **kwargs: sent.append(kwargs))
    assert refused(log([line()] * 3)) == {ANN: 1}
    assert budget_low.disconnect(receiver)
    assert not (sent or caplog.records)


def test_requests_that_never_reach_the_limiter_are_left_out(log, everything, settings):
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", *settings.MIDDLEWARE]
    early = [line(path="/static/a.css"), line(path="/things", status=301), line(method="OPTIONS")]
    report = replay(log([*early, line(path="/static/gone.css", status=404), line(path="/elsewhere", status=302)]))
    assert (report["requests"], report["policies"]["p"]["allowed"], report["refused"]) == (5, 2, 0)
    assert report["notes"][0].endswith(": 3.")


WHEN, REQUEST = "[01/Jan/2030:12:00:00 +0000]", '"POST /plain?a=b HTTP/1.1" 404'
FIELDS = {"ip": ANN, "method": "POST", "path": "/plain", "status": 404}


@pytest.mark.parametrize(
    "text",
    [
        f"{ANN} - - {WHEN} {REQUEST} -",
        f"\ufeff{ANN} - - {WHEN} {REQUEST} 5\r",
        f'{ANN} ident ann {WHEN} {REQUEST} 5 "-" "a \\"{BOB}\\" b"',
        f'{ANN} - ann [x] - {BOB} {WHEN} {REQUEST} 5 "{BOB}" "{BOB}" "-" 0.003',
        f'example.com:443 {ANN} - - [01/Jan/2030:07:00:00 -0500] {REQUEST} 5 "-" "-"',
        f"Jan  1 12:00:00 web nginx[1]: ::ffff:{ANN} - - {WHEN} {REQUEST} 5",
        f'{ANN} - - [01/Jan/2030:13:00:00.000 +0100] "POST http://example.com/%70l\\x61in HTTP/2.0" 404 5',
        f'10.0.0.1 - - {WHEN} {REQUEST} 5 "-" "curl" "{BOB}, {ANN}"',
        f'10.0.0.1 - - {WHEN} {REQUEST} 5 "{ANN}"',
        f'- - - {WHEN} {REQUEST} 5 "-" "curl" host="example.com" rt="0.1" xff="{ANN}"',
        f' - - {WHEN} {REQUEST} 5 "-" "curl" "{ANN}"',
        f'{ANN} - - {WHEN} {REQUEST} 5 "-" "curl" "{BOB}"',
        f"{BOB}, {ANN} - - {WHEN} {REQUEST} 5",
        f"2030-01-01 12:00:00,137 - gunicorn.access - INFO - {ANN} - - {WHEN} {REQUEST} 5",
        f'2030-01-01 12:00:00,137 - gunicorn.access - INFO -  - - {WHEN} {REQUEST} 5 "-" "curl" "{ANN}"',
        f"[2030-01-01 12:00:00 +0000] [7] [INFO] {ANN} - {BOB} {WHEN} {REQUEST} 5",
        f"12:00:00,137 - INFO     - {ANN} - - {WHEN} {REQUEST} 5",
        f"<190>1 2030-01-01T12:00:00Z {BOB} nginx - - - {ANN} - - {WHEN} {REQUEST} 5",
        f"{ANN} example.com - - {WHEN} {REQUEST} 5",
        f"{ANN} example.com:443 - ann {WHEN} {REQUEST} 5",
        f"{ANN} example.com - {WHEN} {REQUEST} 5",
        f"{BOB}:443 {ANN} - - {WHEN} {REQUEST} 5",
        f'unix: - {BOB} {WHEN} {REQUEST} 5 "-" "curl" "{ANN}"',
        f'{ANN}:50312 - - [01/Jan/2030:12:00:00] "POST /plain" 404 5',
        {"time": WHEN, **FIELDS},
        {"ts": "2030/01/01 12:00:00.000", **FIELDS},
        {"ts": START.timestamp() * 1e9, **FIELDS},
        {"ts": START.timestamp(), **FIELDS, "headers": {"Timestamp": ["1"], "Remote-Addr": [BOB]}},
        {"time_local": WHEN[1:-1], "remote_addr": ANN, "request": "POST /plain HTTP/1.1", "status": "404"},
        {"time_iso8601": "2030-01-01T14:00:00+02:00", **FIELDS, "ip": "10.0.0.1", "http_x_forwarded_for": ANN},
        {"@timestamp": "2030-01-01 12:00:00,000", **FIELDS},
        {"timestamp": int(START.timestamp() * 1000), **FIELDS},
        {
            "ts": START.timestamp(),
            "request": {"remote_ip": "::1", "method": "POST", "uri": "/plain", "headers": {"X-Forwarded-For": [ANN]}},
            "status": 404,
        },
        {
            "StartUTC": "2030-01-01T12:00:00.000000001Z",
            **{"ClientHost": ANN, "RequestMethod": "POST", "RequestPath": "/plain", "DownstreamStatus": 404},
        },
        {
            "timestamp": "2030-01-01T12:00:00Z",
            "httpRequest": {"remoteIp": ANN, "requestMethod": "POST", "requestUrl": "https://a.b/plain", "status": 404},
        },
    ],
)
def test_each_format_gives_the_same_request(log, configure, text):
    configure(TRUSTED_PROXY_COUNT=1)
    make_policy("p", "1/min", routes=["POST /plain"], per=["ip"], counts="failures")
    report = replay(log(f"{text if isinstance(text, str) else json.dumps(text)}\n"))
    assert report["policies"]["p"]["nearest"] == [
        {"caller": ANN, "used": 1, "limit": "1/min", "at": "2030-01-01T12:00:00Z"}
    ]


def test_a_forwarded_address_is_not_believed_without_the_setting(log, everything):
    path = log(line(0, "10.0.0.1").replace("\n", f' "192.0.2.{n}"\n') for n in range(3))
    assert refused(path) == {"10.0.0.1": 1}
    assert "TRUSTED_PROXY_COUNT" in command("replay", path)


def test_a_host_name_is_a_caller_of_its_own(log, everything):
    assert refused(log([line(0, "a.example"), line(0, "b.example")] * 2 + [line(0, "a.example")])) == {"a.example": 1}


def test_files_gzip_and_standard_input_are_merged_by_time(log, everything):
    old, new = gzip.compress(f"{line(0)}{line(200)}".encode()), [line(400), line(100), line(230)]
    with patch("sys.stdin", TextIOWrapper(BufferedReader(BytesIO(gzip.compress(line(210).encode()))))):
        report = replay(log(new), log("", "empty.log"), "-", log(old, "access.log.1"))
    assert (report["requests"], report["notes"]) == (6, [])
    assert [each["first"] for each in report["policies"]["p"]["callers"]] == ["2030-01-01T12:03:50Z"]


@pytest.mark.slow
def test_a_long_log_may_be_newest_first_and_a_wrong_year_spoils_nothing(log):
    make_policy("p", "1/s", routes=["/plain"], per=["ip"])
    report = replay(log([*map(line, range(30_000, 0, -1)), line(10**9), line(0)]))
    assert (report["requests"], report["refused"], report["notes"]) == (30_002, 0, [])


def test_lines_that_share_a_second_keep_their_order_in_a_newest_first_log(log):
    make_policy("p", "1/min", routes=["/**"], per=["ip"], counts="failures")
    lines = [line(0), line(1), line(1), line(1, status=404), line(2)]
    assert refused(log(lines)) == refused(log(lines[::-1])) == {ANN: 1}


def test_unreadable_lines_are_counted_and_stay_text(log, everything):
    junk = [
        "\x1b]0;owned\x07\n",
        line().replace("Jan", "Foo"),
        line().replace("01/", "32/"),
        "{\n",
        "x" * 60_000 + "\n",
    ]
    junk += [json.dumps(FIELDS | {"time": time, "path": path}) + "\n" for time, path in ((1, "/"), (2e9, None))]
    odd = [line(path=path) for path in ("/\x1b[2J", "//[", "*", "/%00%ff", "/\\xff")]
    odd += [line(0, "\x1b[2J"), line(method="X-Y"), json.dumps(FIELDS | {"time": 2e9, "path": "/\ud800"}) + "\n"]
    path = log("".join([line(), *junk, "\n", *odd]).encode() + line(path="/\xff").encode("latin-1"))
    report, text = replay(path), command("replay", path)
    assert (report["requests"], report["skipped"]) == (9, 8)
    assert r"access.log, line 2: '\x1b]0;owned\x07'" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no lines in"),
        (b'[01/Jan/2030 12:00:00] "GET / HTTP/1.1" 200 5', "common or combined"),
        (json.dumps(FIELDS).encode(), "none of the fields msec, time_iso8601"),
        (json.dumps(FIELDS, indent=1).encode(), "one whole object"),
        (line().replace("Jan", "Okt").encode(), "time, request or status is not valid"),
        (json.dumps(FIELDS | {"date": "2030-01-01"}).encode(), "time, request or status is not valid"),
        (b'INFO:     203.0.113.5:50312 - "GET / HTTP/1.1" 200 OK', "common or combined"),
        (f"INFO {WHEN} {REQUEST} 5".encode(), "address cannot be found"),
        (f"2030-01-01 12:00:00,137 - django.server - INFO - {WHEN} {REQUEST} 5".encode(), "address cannot be found"),
        (f"12:00:00,137 - INFO {WHEN} {REQUEST} 5".encode(), "address cannot be found"),
        (line(0, "0.113.5").encode(), "address cannot be found"),
        (line().encode("utf-16"), "UTF-8"),
        (bz2.compress(line().encode()), "gzip"),
        (gzip.compress(line().encode(), mtime=0)[:-9], "ended before"),
    ],
)
def test_a_file_with_nothing_to_read_is_an_error_that_names_the_cause(log, everything, content, cause):
    with pytest.raises(CommandError, match=cause) as raised:
        replay(log(content), *([log([line()], "good.log")] if content else []))
    assert "access.log" in str(raised.value)


def test_other_mistakes_are_named(log, tmp_path):
    path = log([line()])
    for arguments, cause in [
        ([path], "no policy to replay"),
        ([tmp_path / "gone"], "gone cannot be read"),
        ([path, "--policies", tmp_path], "cannot be read"),
        ([path, "--policies", log('policies.p.limits = ["5/fortnight"]', "bad.toml")], "fortnight"),
        ([path, "--suggest"], "takes neither"),
    ]:
        with pytest.raises(CommandError, match=cause):
            replay(*arguments)


def test_progress_is_shown_only_on_a_terminal(log, everything):
    for is_terminal in (True, False):
        errors = StringIO()
        errors.isatty = lambda answer=is_terminal: answer
        call_command("ratelimits", "replay", str(log([line()])), stdout=StringIO(), stderr=errors)
        assert ("###] 100%" in errors.getvalue()) if is_terminal else not errors.getvalue()


def test_the_busiest_caller_is_remembered_among_many(log, everything):
    others = [line(n, "11." + ".".join(map(str, n.to_bytes(3)))) for n in range(3000)]
    assert replay(log([line(), line(), *others]))["policies"]["p"]["nearest"][0]["caller"] == ANN
