"""The tutorial, typed in block by block."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.servers import Server, free_port, program
from tests.sites import ROOT
from tests.support.manual import read_blocks


@pytest.mark.live
def test_the_tutorial_does_what_it_shows(tmp_path):
    program("curl")
    port, site = free_port(), tmp_path / "mysite"
    env = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "TMPDIR": str(tmp_path),
        "DJANGO_SUPERUSER_PASSWORD": "tutorial",
    }
    output, compared = "", 0
    with ExitStack() as running:
        for block in read_blocks("docs/tutorial.md"):
            code = block.code.replace(":8000", f":{port}")
            if block.language == "text":
                assert re.search(".*".join(map(re.escape, re.split(r"\s*\.\.\.\s*", code.strip()))), output, re.S), (
                    output
                )
                compared += 1
            elif block.language != "sh":
                with (site / block.file).open("a" if "at the end" in code.splitlines()[0] else "w") as file:
                    file.write(code)
            elif "runserver" in code:
                running.enter_context(Server(["sh", "-c", f"{code.strip()} {port}"], port, tmp_path, env=env, cwd=site))
            elif not code.startswith("pip install"):
                code = code.replace("createsuperuser", "createsuperuser --noinput --username me --email me@example.com")
                folder = site if site.exists() else tmp_path
                done = subprocess.run(["sh", "-ec", code], env=env, cwd=folder, capture_output=True, text=True)
                assert done.returncode == 0, code + done.stdout + done.stderr
                output = done.stdout
    assert compared
