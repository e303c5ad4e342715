"""Our servers as processes, and plain requests to them."""

import http.client
import subprocess
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from tests.support import STREAMPROF, log_bytes


def get(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def serving_command(*arguments, port=0, **options):
    command = [*STREAMPROF, *map(str, arguments), "--serve", "--port", str(port)]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **streams, **options) as process:
        try:
            yield process.stderr.readline().split()[-1].decode(), process
        finally:
            process.terminate()


def append(path, *records):
    with path.open("ab") as file:
        file.write(log_bytes(records))
