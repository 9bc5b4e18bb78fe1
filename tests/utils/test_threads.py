"""A background job outlives its failures."""

import threading

from tests.servers import wait_until
from tests.support.internals import background_job


def test_a_job_runs_again_after_it_raised(caplog):
    job = background_job("faulty", lambda: 1 / 0)
    for times in (1, 2):
        job.ask()
        wait_until(lambda times=times: caplog.text.count("'faulty' failed") == times)


def test_a_thread_that_cannot_start_fails_no_request(monkeypatch, caplog):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    done = threading.Event()
    job = background_job("late", done.set)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        job.ask()
    assert "cannot be started" in caplog.text
    job.ask()
    assert done.wait(30)
