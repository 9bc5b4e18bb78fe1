"""Lines of an access log."""

from datetime import timedelta

from tests.support.clients import START

ANN, BOB = "203.0.113.5", "203.0.113.6"


def line(second=0, address=ANN, path="/plain", status=200, method="GET"):
    when = f"{START + timedelta(seconds=second):%d/%b/%Y:%H:%M:%S %z}"
    return f'{address} - - [{when}] "{method} {path} HTTP/1.1" {status} 512 "-" "Mozilla/5.0"\n'


SCANNERS = """
[policies.scanners]
routes = ["/**"]
per = ["ip"]
counts = "failures"
statuses = [404]
limits = ["20/min"]
ban = ["10min", "1h", "1d"]
"""
