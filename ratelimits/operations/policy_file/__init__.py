"""The policy file: TOML that carries policies, tiers and the lockout rule between installations."""

from ratelimits.operations.policy_file.exporting import export_policies
from ratelimits.operations.policy_file.importing import import_policies
from ratelimits.operations.policy_file.reading import MAX_FILE_SIZE, read_text

__all__ = ["MAX_FILE_SIZE", "export_policies", "import_policies", "read_text"]
