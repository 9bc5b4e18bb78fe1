#!/usr/bin/env python
"""Commands for the example sites. Pick another with ``--settings testproject.hosting.settings``."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "testproject.controlpanel.settings")
    execute_from_command_line(sys.argv)
