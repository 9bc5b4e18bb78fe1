import secrets
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandParser, call_command

from ratelimits.lockout import unlock
from ratelimits.models import Policy
from ratelimits.operations.policy_file import import_policies
from testproject.demo.catalogue import create_users, read_tour, site_file


class Command(BaseCommand):
    help = "Set up the example site, keeping what an earlier run left, and serve it on loopback."
    requires_system_checks = []  # They run once the tables and policies exist.

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--no-serve", action="store_true", help="Only set up, for use with another server.")

    def handle(self, *args: Any, port: int, no_serve: bool, **options: Any) -> None:
        call_command("migrate", verbosity=0, skip_checks=True)
        if not Policy.objects.exists():  # After the first run they are the operator's.
            import_policies(site_file("policies.toml"))
        create_users()
        address = f"127.0.0.1:{port}"
        self.stdout.write(
            f"\n{read_tour()['title']}\n"
            f"  Home:     http://{address}/\n"
            f"  Admin:    http://{address}/admin/\n"
            f"  Username: operator\n"
            f"  Password: {operator_password()}\n\n"
        )
        self.stdout.flush()
        if not no_serve:
            call_command("runserver", address, use_reloader=False, insecure_serving=True)


def operator_password() -> str:
    """The same as last time, so that the operator stays signed in."""
    path = settings.DEMO_DIR / f"{settings.DEMO_SITE}-password"
    operator, _ = User.objects.update_or_create(
        username="operator", defaults={"is_active": True, "is_staff": True, "is_superuser": True}
    )
    password: str = path.read_text() if path.exists() else ""
    if not (password and operator.check_password(password)):
        password = secrets.token_hex(6)
        path.write_text(password)
        operator.set_password(password)
        operator.save()
        operator.groups.set(User.objects.get(username="alice").groups.all())
    unlock(operator)
    return password
