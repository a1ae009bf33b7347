"""The proxy, against servers on loopback. Address rules are tested as pure functions in unit/test_egress.py."""

import http.server
import ssl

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
