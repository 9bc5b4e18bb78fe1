"""The subcommands for the policy file and the public page. Each one's docstring is its help."""

from contextlib import nullcontext
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.utils.translation import ngettext

from ratelimits.core.translation import gettext as _
from ratelimits.management.output import read_policy_file
from ratelimits.models.revision import one_change
from ratelimits.operations.history import printable
from ratelimits.operations.identity import current_rules
from ratelimits.operations.import_effects import import_effects
from ratelimits.operations.limits_page import as_markdown, as_page
from ratelimits.operations.policy_file import export_policies, plan_import, validate_policies
from ratelimits.operations.scaffold import starter_file


def add_subcommands(add: Any) -> None:
    add("init", print_starter_file)
    parser = add("import", import_file)
    parser.add_argument("file", metavar="FILE", help="a TOML file, or - for standard input")
    parser.add_argument("--dry-run", action="store_true", help="print the difference and change nothing")
    parser.add_argument("--prune", action="store_true", help="delete the policies and tiers that the file leaves out")
    parser.add_argument("--check", action="store_true", help="as --dry-run, and exit 1 if anything would change")
    add("validate", validate_file).add_argument("file", metavar="FILE", help="a TOML file, or - for standard input")
    add("export", export_file)
    parser = add("docs", print_public_page)
    parser.add_argument("--format", choices=["markdown", "html"], default="markdown", help="default: markdown")


def print_starter_file(command: BaseCommand, **options: Any) -> None:
    """Print a starter policy file for this site, with its DRF rates and django-axes settings carried over."""
    command.stdout.write(starter_file())


def validate_file(command: BaseCommand, *, file: str, **options: Any) -> None:
    """Find the errors in a policy file, with no database."""
    validate_policies(read_policy_file(file))
    command.stdout.write(_("The file is valid."))


def import_file(command: BaseCommand, *, file: str, dry_run: bool, check: bool, prune: bool, **options: Any) -> None:
    """Apply a policy file: all of it, or nothing."""
    text = read_policy_file(file)
    dry_run = dry_run or check
    with nullcontext() if dry_run else one_change():
        plan = plan_import(text, prune=prune)
        effects = import_effects(plan)
        if not dry_run:
            plan.save()
    differences = plan.differences
    count = len(differences)
    if dry_run:
        summary = ngettext("Dry run: %(n)s change would be made.", "Dry run: %(n)s changes would be made.", count)
    else:
        summary = ngettext("Imported: %(n)s change.", "Imported: %(n)s changes.", count)
    summary %= {"n": f"{count:,}"}
    if options["verbosity"]:
        command.stdout.write("\n".join([*map(str, differences), summary]) if differences else _("No changes."))
    for effect in effects:
        command.stderr.write(_("Warning: %(effect)s", effect=printable(effect)), command.style.WARNING)
    if check and differences:
        raise CommandError(_("The site differs from the file."))


def export_file(command: BaseCommand, **options: Any) -> None:
    """Write the policies, tiers and lockout rule to standard output, as a policy file."""
    command.stdout.write(export_policies())


def print_public_page(command: BaseCommand, format: str, **options: Any) -> None:
    """Print the public page of limits, from the live policies and URLs."""
    write = as_page if format == "html" else as_markdown
    command.stdout.write(write(current_rules()), ending="")
