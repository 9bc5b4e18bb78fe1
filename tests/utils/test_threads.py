"""A background job outlives its failures."""

import threading

import pytest

from tests.servers import wait_until
from tests.sites import Site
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


@pytest.mark.live
def test_a_process_that_ends_waits_for_the_write_that_a_job_has_begun(tmp_path):
    site = Site(tmp_path)
    site.set_up("""
        import threading, time
        from django.db import transaction
        from django.db.backends.signals import connection_created
        from ratelimits import charge

        def write_slowly(execute, sql, *args):
            if "usagerecord" in sql and not has_begun.is_set():
                has_begun.set()
                time.sleep(0.3)
            return execute(sql, *args)

        def watch(connection, **kwargs):
            connection.execute_wrappers.append(write_slowly)

        make_policy("tokens", "100/month", per="user")
        has_begun = threading.Event()
        connection_created.connect(watch)
        with transaction.atomic():  # So the record is left to the job.
            charge("tokens", key=1, cost=7)
        assert has_begun.wait(30)
    """)
    assert site.python("print([record.used for record in UsageRecord.objects.all()])") == "[7]"
