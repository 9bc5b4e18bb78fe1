"""A site's tests, which know nothing of rate limits."""

from urllib.request import ProxyHandler, build_opener

from django.contrib.auth import authenticate
from django.contrib.auth.models import User
from django.test import LiveServerTestCase, RequestFactory, SimpleTestCase, TestCase, TransactionTestCase
from own_urls import contact, count


class Pages:
    def test_pages(self):
        for url in ("/", "/async/", "/contact/", "/contact/", "/contact/"):
            self.assertEqual(self.client.get(url).status_code, 200)

    test_pages_again = test_pages

    async def test_async_pages(self):
        for url in ("/", "/async/", "/contact/"):
            self.assertEqual((await self.async_client.get(url)).status_code, 200)

    def test_a_backend_that_needs_no_database(self):
        self.assertEqual(authenticate(username="remote", password="remote").username, "remote")


class Queries(Pages):
    def test_queries_of_views(self):
        with self.assertNumQueries(0):
            self.client.get("/contact/")
        with self.assertNumQueries(1):
            self.client.get("/count/")
        with self.assertNumQueries(1), self.assertNoLogs():
            self.assertEqual([view(RequestFactory().get("/")).status_code for view in (contact, count)], [200, 200])

    def test_queries_of_signing_in(self):
        User.objects.create_user("ann", password="right")
        with self.assertNumQueries(1):
            self.assertIsNotNone(authenticate(username="ann", password="right"))

    def test_signing_in(self):
        ann = User.objects.create_user("ann", password="right")
        self.assertFalse(self.client.login(username="ann", password="wrong"))
        self.assertTrue(self.client.login(username="ann", password="right"))
        self.client.force_login(ann)
        self.assertEqual(self.client.get("/").wsgi_request.user, ann)


class Simple(Pages, SimpleTestCase):
    pass


class InTransaction(Queries, TestCase):
    pass


class Committing(Queries, TransactionTestCase):
    pass


class SomeApps(Pages, TransactionTestCase):
    available_apps = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]


class Live(LiveServerTestCase):
    def test_page(self):
        with build_opener(ProxyHandler({})).open(f"{self.live_server_url}/") as response:
            self.assertEqual(response.status, 200)
