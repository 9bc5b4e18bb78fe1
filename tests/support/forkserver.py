"""``python -m``, forked from a process that has imported Django already: those imports are most of a site's start.

The server imports nothing of ours and reads no settings. Each child loads both, and exits as any program does.
"""

import atexit
import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
import threading
import time
from functools import cache
from importlib import import_module

# None of them may keep the settings, the environment or the working directory at import. gunicorn would.
PRELOADED = """
    django.contrib.admin django.contrib.auth.hashers django.contrib.staticfiles.handlers django.core.asgi
    django.core.management.commands.migrate django.core.management.commands.shell django.core.wsgi
    django.db.backends.postgresql.base django.db.backends.sqlite3.base django.templatetags.i18n django.test
    django_redis.cache django_redis.client jwt pydantic.fields pydantic.main pydantic.types rest_framework.compat
    tomli_w tomllib uvicorn.lifespan.off uvicorn.loops.auto uvicorn.main uvicorn.protocols.http.auto
"""
_lock = threading.Lock()


@cache
def _server():
    env = {name: value for name, value in os.environ.items() if name not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-P", __file__], env=env, text=True, start_new_session=True, **pipes)
    atexit.register(server.communicate)
    return server


def _ask(**question):
    with _lock:
        print(json.dumps(question), file=_server().stdin, flush=True)
        return json.loads(_server().stdout.readline())


class Fork:
    """Like ``Popen([sys.executable, "-m", *command], start_new_session=True)``. Its output goes to two open files."""

    returncode = None

    def __init__(self, command, *, env, cwd, stdout, stderr):
        self.pid = _ask(command=command, env=env, cwd=str(cwd), outputs=[stdout.name, stderr.name])

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(pid=self.pid)
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.01)
        return self.returncode


def _serve():
    """Answers until the tests end. It returns only in a child, with what that is to run."""
    for question in map(json.loads, sys.stdin):
        if "pid" in question:
            ended, status = os.waitpid(question["pid"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return question
        print(json.dumps(answer), flush=True)
    sys.exit()


def _run(command, env, cwd, outputs):
    os.setsid()
    for number, path in enumerate([os.devnull, *outputs]):
        with open(path, "ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # A site may have a TMPDIR of its own.
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for name in PRELOADED.split():
        import_module(name)
    gc.freeze()
    gc.set_threshold(20_000)
    _run(**_serve())
