"""Logs that real servers wrote, with the formats in docs/replay.md."""

import json
from collections import Counter

import pytest
import urllib3

from tests.servers import AS_ROOT, Server, free_port, program, wait_until
from tests.sites import Site
from tests.support.logs import SCANNERS
from tests.support.manual import block

POLICIES = """
policies.site = { routes = ["/**"], exclude = ["/health"], per = ["ip"], limits = ["40/hour"] }
policies.named = { limits = ["5/hour"] }
policies.console = { routes = ["/vps/{id}/console"], per = ["url:id"], limits = ["3/day bucket"] }
policies.misses = { routes = ["/missing/**"], per = ["ip"], counts = "failures", limits = ["4/hour"] }
"""
POLICIES += SCANNERS
LOAD = {
    "127.0.1.1": ["/plain", "/health", "/api?page=2"] * 25,
    "127.0.1.2": ["/function", "/scope"] * 4,
    "127.0.1.3": [f"/missing/é{n}" for n in range(7)] + ["/things", "/things/"],
    "127.0.1.4": ["/vps/123/console", "/vps/456/console"] * 4,
    "127.0.1.5": ["/plain"] * 39,
    "127.0.1.6": [f"/{n}.php" for n in range(22)] + ["/plain"] * 3,
}


def nginx(folder, upstream):
    port = free_port()
    temp = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    location = block("docs/proxies.md", "nginx", "proxy_pass").replace(":8000", f":{upstream}")
    logs = block("docs/replay.md", "nginx", "log_format").replace("/var/log/nginx", str(folder))
    (config := folder / "nginx.conf").write_text(
        f"{'user root;' * AS_ROOT} daemon off; pid {config}.pid; events {{}} http {{ {temp} {logs}"
        f"access_log {folder}/access.log combined; server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    return Server([program("nginx"), "-e", "stderr", "-c", config], port, folder)


@pytest.mark.live
def test_a_replay_gives_the_verdicts_that_the_servers_gave(tmp_path):
    site = Site(tmp_path, ROOT_URLCONF="tests.support.urls", RATELIMITS={"TRUSTED_PROXY_COUNT": 1}).migrate()
    (tmp_path / "limits.toml").write_text(POLICIES)
    site.manage("ratelimits", "import", "limits.toml")
    log_format = block("docs/replay.md", "python", "access_log_format")
    (tmp_path / "gunicorn.conf.py").write_text(f"accesslog = 'gunicorn.log'\n{log_format}")
    logs, live = [tmp_path / name for name in ("access.log", "access.json", "gunicorn.log")], Counter()
    requests = 0

    def all_are_logged():
        return all(len(log.read_bytes().splitlines()) == requests for log in logs)

    with site.gunicorn(workers=2) as app, nginx(tmp_path, app.port) as proxy:
        for address, paths in LOAD.items():
            with urllib3.HTTPConnectionPool("127.0.0.1", proxy.port, source_address=(address, 0), timeout=60) as pool:
                for path in paths:
                    answer = pool.request("GET", path, retries=False)
                    requests += 1
                    # A worker logs after it has answered, so the other one could log the next request first.
                    wait_until(all_are_logged)
                    if answer.status == 429:
                        live[answer.json()["policy"], address] += 1
    assert sorted(live.values()) == [2, 3, 3, 5, 10]
    for log in logs:
        report = json.loads(site.manage("ratelimits", "replay", log, "--json").stdout)
        callers = [(name, each) for name, policy in report["policies"].items() for each in policy["callers"]]
        assert {(name, each["caller"]): each["refused"] for name, each in callers} == live
        assert (report["requests"], report["skipped"]) == (requests, 0)
        assert report["policies"]["site"]["nearest"][0]["used"] == 39
        assert report["policies"]["scanners"]["callers_banned"] == 1
