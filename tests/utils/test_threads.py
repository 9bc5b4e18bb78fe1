"""A background job outlives its failures."""

import threading

from ratelimits.utils.threads import Job
from tests.servers import wait_until


def test_a_job_runs_again_after_it_raised(caplog):
    job = Job("faulty", 0, lambda: 1 / 0)
    for times in (1, 2):
        job.ask()
        wait_until(lambda times=times: caplog.text.count("'faulty' failed") == times)


def test_a_thread_that_cannot_start_fails_no_request(monkeypatch, caplog):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    done = threading.Event()
    job = Job("late", 0, done.set)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        job.ask()
    assert "cannot be started" in caplog.text
    job.ask()
    assert done.wait(30)
