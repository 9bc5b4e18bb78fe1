import json
import logging
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.contrib.auth.models import Group, User
from django.core.management import BaseCommand, CommandError, CommandParser, call_command
from django.db import OperationalError
from django.test import Client
from rest_framework.authtoken.models import Token

from ratelimits.engine.activity import recorder
from ratelimits.models import Policy
from testproject.demo.catalogue import read_tour

CUSTOMERS = 12
SCANNERS = Path(__file__).parents[2] / "scanners.toml"
PROBES = ["/.env", "/.git/config", "/wp-login.php", "/phpmyadmin/index.php", "/backup.zip"]


class Command(BaseCommand):
    help = "Play customers, a scraper and a scanner, so that the console has something to show."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--seconds", type=float, default=3600, help="How long to go on, unless interrupted.")

    def handle(self, *args: Any, seconds: float, **options: Any) -> None:
        try:
            customers = [caller(f"customer-{n}", f"198.51.100.{n}") for n in range(1, CUSTOMERS + 1)]
        except OperationalError as error:
            raise CommandError(f"Run `make demo` for this site first ({error}).") from error
        scraper = caller("scraper", "203.0.113.66")
        scanner = Client(REMOTE_ADDR="203.0.113.99", headers={"Host": "localhost"})
        if not Policy.objects.filter(name="scanners").exists():
            call_command("ratelimits", "import", str(SCANNERS), stdout=self.stdout)
        # Wrong passwords would lock the account that the home page shows lockout with.
        sections = read_tour()["sections"].values()
        stops = [stop for each in sections for stop in each if "password" not in stop.get("body", {})]
        logging.getLogger("ratelimits").setLevel(logging.ERROR)
        logging.getLogger("django.request").setLevel(logging.ERROR)
        self.stdout.write("Sending traffic. Watch it under Rate limits in the admin; Ctrl-C stops.")

        statuses: Counter[int] = Counter(scanner.get(probe).status_code for probe in PROBES * 5)
        end = time.monotonic() + seconds
        with suppress(KeyboardInterrupt):
            while time.monotonic() < end:
                statuses[send(random.choice(customers), random.choice(stops))] += 1
                statuses[send(scraper, random.choice(stops[:3]))] += 1
                statuses[scanner.get(random.choice(PROBES)).status_code] += 1
                time.sleep(random.uniform(0, 0.2))
        recorder.flush()
        self.stdout.write(", ".join(f"{count} answered {status}" for status, count in sorted(statuses.items())))


def caller(name: str, address: str) -> Client:
    """It calls the site within this process, which shares the server's store, so it can have any address."""
    user, _ = User.objects.get_or_create(username=name)
    user.groups.add(Group.objects.get_or_create(name=name)[0])
    token, _ = Token.objects.get_or_create(user=user)
    return Client(REMOTE_ADDR=address, headers={"Host": "localhost", "Authorization": f"Token {token.key}"})


def send(client: Client, stop: dict[str, Any]) -> int:
    body = json.dumps(stop["body"]).replace("carol@", f"user{random.randrange(20)}@") if "body" in stop else ""
    response = client.generic(stop["method"], stop["path"], body, "application/json")
    response.close()
    return response.status_code
