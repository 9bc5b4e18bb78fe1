"""100 clients that each send request after request, straight to Django's handler, so that none ever rests.

Run it with ``wsgi`` or ``asgi``, and a path. When one client has had all its turns, it prints the statuses that each
got for that path.
"""

import asyncio
import io
import json
import sys
import threading

CLIENTS, TURNS = 100, 9
finished = threading.Event()


def wsgi_clients(path):
    from concurrent.futures import ThreadPoolExecutor

    from django.core.wsgi import get_wsgi_application

    application = get_wsgi_application()

    def get(path):
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": path, "HTTP_HOST": "localhost", "wsgi.input": io.BytesIO()}
        response = application(environ, lambda status, headers: None)
        response.close()
        return response.status_code

    def client(number):
        statuses = []
        start.wait()
        while len(statuses) < TURNS and not finished.is_set():
            get(f"{path}-{number}-{len(statuses)}")  # Only a caller who is not refused is sure to reach Redis.
            statuses.append(get(path))
        finished.set()
        return statuses

    get(f"{path}-first")
    start = threading.Barrier(CLIENTS)
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(client, range(CLIENTS)))


async def asgi_clients(path):
    from django.core.asgi import get_asgi_application

    application = get_asgi_application()

    async def get(path):
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "GET", "path": path, "headers": [(b"host", b"localhost")]}
        await application(scope, incoming.get, outgoing.put)
        return outgoing.get_nowait()["status"]

    async def client(number):
        statuses = []
        while len(statuses) < TURNS and not finished.is_set():
            await get(f"{path}-{number}-{len(statuses)}")
            statuses.append(await get(path))
        finished.set()
        return statuses

    await get(f"{path}-first")
    return await asyncio.gather(*map(client, range(CLIENTS)))


if __name__ == "__main__":
    _, kind, path = sys.argv
    print(json.dumps(asyncio.run(asgi_clients(path)) if kind == "asgi" else wsgi_clients(path)))
