"""Extra packages, from an index that the test serves."""

import base64
import http.server
import io
import secrets
import zipfile

import pytest
from support import web_server

import kernelexec


def wheel(name):
    info = f"{name}-1.0.dist-info"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(f"{name}.py", "VALUE = 7\n")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return file.getvalue()


@pytest.fixture
def index(monkeypatch):
    """A private index with one wheel, and one package that has only source. It yields its requests."""
    name, requests = f"sample{secrets.token_hex(4)}", []
    pages = {
        f"/simple/{name}/": f'<a href="/{name}-1.0-py3-none-any.whl">{name}-1.0-py3-none-any.whl</a>'.encode(),
        "/simple/sourceonly/": b'<a href="/sourceonly-1.0.tar.gz">sourceonly-1.0.tar.gz</a>',
        f"/{name}-1.0-py3-none-any.whl": wheel(name),
    }

    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            known = self.headers.get("Authorization") == f"Basic {base64.b64encode(b'me:hunter2').decode()}"
            body = pages.get(self.path, b"") if known else b""
            self.send_response(401 if not known else 200 if body else 404)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with web_server(Index) as port:
        url = f"http://me:hunter2@localhost:{port}/simple"
        monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
        monkeypatch.setenv("PIP_INDEX_URL", url)
        yield name, url, requests


def test_the_operators_index_is_used_once_and_its_password_stays_out(box, index):
    name, _, requests = index
    code = f"import {name}, os; print({name}.VALUE); os.system('env; cat /proc/*/environ; grep -r hunter2 /opt /etc /run/*.pem')"
    result = box.run(code, packages=[name], timeout=5)
    assert result.stdout.startswith("7\n")
    assert "hunter2" not in result.stdout
    requests.clear()
    with kernelexec.Interpreter(packages=f"\ufeff{name.upper()}\n\n") as other:
        assert (other.run(f"import {name}").status, requests) == ("ok", [])


def test_source_packages_are_never_fetched_or_built(box, index):
    with pytest.raises(kernelexec.PackageError, match="Only wheels") as caught:
        box.run("", packages=["sourceonly"])
    assert "hunter2" not in str(caught.value)
    assert "/sourceonly-1.0.tar.gz" not in index[2]


def test_pip_install_works_in_a_cell_that_may_reach_the_index(box, index):
    name, url, _ = index
    result = box.run(
        f"%pip install -q --index-url {url} {name}\nimport {name}; {name}.VALUE", allow_hosts=["localhost"]
    )
    assert result.output.endswith("7\n"), result.output


def test_what_the_image_has_is_not_installed_again(box):
    assert box.run("", packages=["pandas", "numpy>=2"]).environment["packages"] == []


@pytest.mark.parametrize(
    "line",
    [
        "-e .",
        "--index-url http://localhost",
        "x @ https://localhost/x.whl",
        "./folder",
        "/etc",
        "x.whl",
        "git+https://localhost/x",
    ],
)
def test_options_urls_and_paths_are_refused(box, line):
    with pytest.raises(kernelexec.InputError, match="Options, URLs and local paths"):
        box.run("", packages=[line])


def test_r_packages_are_sent_to_an_image_spec(box):
    with pytest.raises(kernelexec.PackageError, match="image spec"):
        box.run("", language="r", packages=["r-forecast"])
    assert "image spec" in box.run("library(forecast)", language="r").output
