"""The proxy, against servers on loopback. Address rules are tested as pure functions in unit/test_network_rules.py."""

import contextlib
import http.server
import select
import socket
import ssl
import struct
import time

import pytest
from support import run_in_image, web_server


@pytest.fixture
def box(local_box):
    return local_box


class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = b"hello " + self.rfile.read(int(self.headers.get("Content-Length", 0))) + b"\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout both.pem -out both.pem"
    run_in_image(command.split(), folder).check_returncode()
    return folder / "both.pem"


@pytest.fixture(params=["plain", "tls"])
def url(request, certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with web_server(Echo, context if request.param == "tls" else None) as port:
        yield f"{'https' if request.param == 'tls' else 'http'}://localhost:{port}/"


CLIENTS = {
    "requests": ("python", "import requests; print(requests.post('URL', data='').text, end='')"),
    "urllib": ("python", "import urllib.request as u; print(u.urlopen('URL').read().decode(), end='')"),
    "curl": ("bash", "curl -fsS URL; ! grep -s PRIVATE $SSL_CERT_FILE"),
    "R": ("r", "download.file('URL', '/tmp/f', quiet = TRUE); writeLines(readLines('/tmp/f'))"),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_named_host_is_reached_with_no_set_up(box, url, client):
    language, code = CLIENTS[client]
    result = box.run(code.replace("URL", url), language=language, allow_hosts=["localhost"])
    assert (result.status, result.output) == ("ok", "hello \n")


def test_a_large_body_goes_both_ways(box, url):
    code = f"import requests; len(requests.post({url!r}, data=b'x' * 5_000_000).content)"
    assert box.run(code, allow_hosts=["localhost"]).output == "5000007\n"


@pytest.mark.parametrize(
    "options",
    [{"allow_hosts": ["example.invalid"]}, {"allow_hosts": ["localhost:1"]}, {"allow_internet": True}],
    ids=str,
)
def test_a_refusal_names_the_host(box, url, options):
    result = box.run(f"curl -fsS --noproxy '' {url}", language="bash", **options)
    assert (result.status, result.stdout) == ("error", "")
    assert "may not reach localhost" in result.output


class Awkward(http.server.BaseHTTPRequestHandler):
    """It never answers /hang, and resets the connection halfway through any other body."""

    def do_GET(self):
        if self.path == "/hang":
            self.server.__dict__.setdefault("held", []).append(self.connection.dup())
            self.close_connection = True
            self.server.shutdown_request = lambda connection: connection.close()
            return
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nthe first half")
        time.sleep(0.2)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.server.shutdown_request = lambda connection: connection.close()


def test_requests_that_a_cell_gives_up_on_do_not_hold_up_the_next(box):
    with web_server(Awkward) as silent, web_server(Echo) as healthy:
        code = f"""import contextlib, urllib.request as u
for _ in range(70):
    with contextlib.suppress(OSError): u.urlopen('http://localhost:{silent}/hang', timeout=0.02)
print(u.urlopen('http://localhost:{healthy}/', timeout=10).read())"""
        assert box.run(code, allow_hosts=["localhost"]).output == "b'hello \\n'\n"


def test_a_download_that_is_cut_does_not_look_whole(box):
    with web_server(Awkward) as port:
        result = box.run(f"curl -sS http://localhost:{port}/", language="bash", allow_hosts=["localhost"])
    assert (result.exit_code, result.stdout) == (56, "the first half")


@pytest.mark.semantics
def test_the_hosts_own_proxy_is_used_and_its_password_stays_out(box, url, monkeypatch):
    seen = []

    class Proxy(Echo):
        def do_GET(self):
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            super().do_GET()

        def do_CONNECT(self):
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            with socket.create_connection(("localhost", int(self.path.rpartition(":")[2]))) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                ends = {far: self.connection, self.connection: far}
                with contextlib.suppress(OSError):
                    while data := (end := select.select(list(ends), [], [])[0][0]).recv(65536):
                        ends[end].sendall(data)

    with web_server(Proxy) as port:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://me:p%40ss@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")
        result = box.run(f"curl -fsS {url}; env | grep -c p%40ss", language="bash", allow_hosts=["localhost"])
        assert result.stdout == "hello \n0\n"
        assert seen == [
            (url.removeprefix("https://").removesuffix("/") if "https" in url else url, "Basic bWU6cEBzcw==")
        ]
        assert "may not reach" in box.run(f"curl --noproxy '' {url}", language="bash", allow_internet=True).output
        monkeypatch.setenv("no_proxy", "localhost")
        assert (box.run(f"curl -fsS {url}", language="bash", allow_hosts=["localhost"]).stdout, len(seen)) == (
            "hello \n",
            1,
        )
