"""The settings in docs/proxies.md, behind real nginx. Callers connect from loopback addresses of their own."""

import pytest
import urllib3

from tests.helpers import make_policy
from tests.servers import AS_ROOT, Server, free_port, program, wait_until
from tests.sites import Site
from tests.support.manual import block

PAGE = "docs/proxies.md"


def documented(holding):
    exec(block(PAGE, "python", holding), names := {})
    return names["RATELIMITS"]


def nginx(folder, upstream, before="", forwarded=None):
    port = free_port()
    location = block(PAGE, "nginx", "proxy_pass").replace("127.0.0.1:8000", upstream)
    if forwarded is not None:
        location = location.replace("proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;", forwarded)
    temp = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = folder / f"nginx-{port}.conf"
    config.write_text(
        f"{'user root;' * AS_ROOT} daemon off; pid {config}.pid; events {{}}"
        f"http {{ access_log off; {temp} server {{ listen 127.0.0.1:{port}; {before} {location} }} }}"
    )
    return Server([program("nginx"), "-e", "stderr", "-c", config], port, folder)


def remaining(server, source, header="X-Forwarded-For", value=None):
    with urllib3.HTTPConnectionPool("127.0.0.1", server.port, source_address=(source, 0), timeout=60) as pool:
        response = pool.request("GET", "/", headers={header: value} if value else {})
    return int(response.headers["X-RateLimit-Remaining"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"), RATELIMITS=documented("# nginx"))
    site.set_up("make_policy('all', '10/hour', routes=['/**'], per=['ip'])")
    return site


@pytest.mark.live
@pytest.mark.parametrize(("network", "kind"), [(1, "gunicorn"), (2, "unix socket"), (3, "uvicorn")])
def test_nginx_shows_the_caller_and_a_forged_header_changes_nothing(site, tmp_path, network, kind):
    socket = f"unix:{tmp_path}/s"
    app = site.uvicorn() if kind == "uvicorn" else site.gunicorn("-b", socket, workers=1)
    ann, bob = f"127.0.{network}.5", f"127.0.{network}.6"
    with app, nginx(tmp_path, socket if kind == "unix socket" else f"127.0.0.1:{app.port}") as proxy:
        forged = [None, "203.0.113.1", f"203.0.113.2, {bob}", "junk"]
        assert [remaining(proxy, ann, value=value) for value in forged] == [9, 8, 7, 6]
        assert remaining(proxy, bob) == 9
    assert site.python(f"from ratelimits import peek; print(peek('all', key='{ann}').remaining)") == "6"


@pytest.mark.live
@pytest.mark.parametrize("kind", ["gunicorn", "uvicorn"])
def test_two_nginx_joined_by_a_unix_socket(tmp_path, kind):
    site = Site(tmp_path, REST_FRAMEWORK={"NUM_PROXIES": 2})
    site.set_up("make_policy('all', '10/hour', routes=['/**'], per=['ip'])")
    socket = f"unix:{tmp_path}/s"
    with (
        site.uvicorn() if kind == "uvicorn" else site.gunicorn(workers=1) as app,
        nginx(tmp_path, f"127.0.0.1:{app.port}", f"listen {socket};"),
        nginx(tmp_path, socket) as outer,
    ):
        assert [remaining(outer, "127.0.4.5", value=value) for value in (None, "203.0.113.1")] == [9, 8]
        assert remaining(outer, "127.0.4.6") == 9


@pytest.mark.live
def test_an_nginx_that_sets_only_x_real_ip_is_not_believed_on_a_forged_header(tmp_path):
    site = Site(tmp_path)
    site.set_up("make_policy('all', '10/hour', routes=['/**'], per=['ip'])")
    real_ip = "proxy_set_header X-Real-IP $remote_addr;"
    with site.gunicorn(workers=1) as app, nginx(tmp_path, f"127.0.0.1:{app.port}", forwarded=real_ip) as proxy:
        assert [remaining(proxy, "127.0.5.5", value=value) for value in ("203.0.113.1", None)] == [9, 8]
        assert app.log().count("TRUSTED_PROXY_COUNT") == app.log().count("First make it do so") == 1
        wait_until(lambda: "First make it do so" in site.manage("ratelimits", "status").stdout)


@pytest.mark.live
def test_cloudflares_header_is_believed_only_from_its_ranges(site, tmp_path):
    real_ip = block(PAGE, "nginx", "real_ip_header").replace("192.0.2.0/24", "127.0.8.0/24")
    with site.gunicorn(workers=1) as app, nginx(tmp_path, f"127.0.0.1:{app.port}", real_ip) as proxy:
        seen = [
            remaining(proxy, source, "CF-Connecting-IP", f"203.0.113.{caller}")
            for source, caller in [
                ("127.0.8.1", 1),
                ("127.0.8.2", 1),
                ("127.0.8.1", 2),
                ("127.0.9.1", 3),
                ("127.0.9.1", 4),
            ]
        ]
    assert seen == [9, 8, 9, 9, 8]


@pytest.mark.parametrize(
    ("holding", "peer", "appended"),
    [("# nginx", "10.0.1.9", "{}"), ("# nginx", "10.0.1.9", "{}:50123"), ("35.191", "35.191.3.4", "{},198.51.100.7")],
    ids=["AWS", "Azure", "Google"],
)
def test_the_headers_of_cloud_balancers(db, client, settings, holding, peer, appended):
    settings.RATELIMITS = documented(holding)
    make_policy("all", "1/hour", routes=["/**"], per=["ip"])
    headers = [f"192.0.2.{n}, {appended.format(f'203.0.113.{caller}')}" for n, caller in enumerate([1, 1, 2])]
    assert [client.get("/", REMOTE_ADDR=peer, HTTP_X_FORWARDED_FOR=h).status_code for h in headers] == [404, 429, 404]
