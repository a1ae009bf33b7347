"""Extra packages, from an index that the test serves."""

import base64
import http.server
import io
import secrets
import zipfile

import pytest
from support import serving, web_server

import kernelexec
from kernelexec.agents import CodeTool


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


def test_pips_no_index_and_a_timeout_with_a_fraction_are_heeded(box, index, monkeypatch):
    name, _, requests = index
    monkeypatch.setenv("PIP_TIMEOUT", "60.0")
    monkeypatch.setenv("PIP_NO_INDEX", "Yes")
    with pytest.raises(kernelexec.PackageError, match="not found in the provided"):
        box.run("", packages=[name])
    assert requests == []
    monkeypatch.setenv("PIP_NO_INDEX", "0")
    assert box.run(f"import {name}", packages=[name]).status == "ok"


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


def test_r_packages_have_a_setting_of_their_own(box):
    with pytest.raises(kernelexec.PackageError, match="r_packages="):
        box.run("", language="r", packages=["r-forecast"])
    with pytest.raises(kernelexec.PackageError, match="Cannot install the R packages nosuchpackage"):
        box.run("", r_packages=["nosuchpackage"])
    with pytest.raises(kernelexec.InputError, match="Channels, URLs"):
        box.run("", r_packages=["bioconda::r-zoo"])
    assert box.run("", r_packages=["ggplot2"]).environment["r_packages"] == []


def test_an_install_never_swaps_a_library_that_is_loaded(box):
    code = "import dateutil; print(dateutil.__version__)"
    with box.session() as session:
        before = session.run(f"x = 1; {code}").stdout
        with pytest.raises(kernelexec.PackageError, match=r"has loaded dateutil.*reset"):
            session.install(["python-dateutil==2.8.2"])
        assert session.run(f"x; {code}").stdout == before
        session.reset()
        session.install("python-dateutil==2.8.2")
        assert session.run(code).stdout == "2.8.2\n"
    with box.session() as session:
        session.install(["python-dateutil==2.8.2"])
        assert session.run(f"import pandas; {code}").stdout == "2.8.2\n"


@pytest.mark.parametrize(
    ("language", "code", "keyword"),
    [
        ("python", "import nope", " packages="),
        ("python", "%pip install -q nope", " packages="),
        ("bash", "pip install -q nope || true", " packages="),
        ("r", "library(nope)", "r_packages="),
        ("r", "install.packages('nope')", "r_packages="),
    ],
)
def test_a_missing_package_tells_the_model_what_it_can_do(box, language, code, keyword):
    assert keyword in box.run(code, language=language).output.splitlines()[-1]
    assert "`packages` argument" in box.run(code, language=language, allow_packages=["*"]).output.splitlines()[-1]


def test_a_model_can_add_only_what_the_operator_allows(box):
    allowed = {"allow_packages": ["SQLparse", "r-zoo"]}
    assert "packages" not in CodeTool(box).definition()["input_schema"]["properties"]
    assert CodeTool(box).run({"code": "1", "packages": ["sqlparse"]}).is_error
    with box.session(**allowed) as session:
        for tool in (CodeTool(box, **allowed), CodeTool(session)):
            assert "packages" in tool.definition("openai")["parameters"]["required"]
            code = "import sqlparse; sqlparse.__version__"
            assert tool.run({"code": code, "packages": ["sqlparse==0.5.1"]}).texts == ["'0.5.1'\n"]
            assert tool.run({"code": "cat(class(zoo::zoo()))", "language": "r", "packages": ["zoo"]}).texts == ["zoo"]
            for wanted, says in (("humanize", "not allowed"), ("sqlparse==99", "No solution"), ("-e .", "Options")):
                answer = tool.run({"code": "1", "packages": [wanted]})
                assert (answer.is_error, says in answer.texts[0], answer.result) == (True, True, None)


def test_a_servers_sessions_install_only_what_it_allows():
    with serving("--allow-package", "r-zoo", token="t") as server, kernelexec.connect(server.url, token="t") as remote:
        session = remote.session(language="r")
        with pytest.raises(kernelexec.KernelExecError, match="does not allow the package zoo"):
            session.install(["zoo"])
        assert session.install(r_packages=["zoo"])["r_packages"][0].startswith("zoo==")
        assert session.run("cat(class(zoo::zoo()))").output == "zoo"
        assert (
            CodeTool(remote).run({"code": "library(zoo)", "language": "r", "packages": ["zoo"]}).result.status == "ok"
        )


def test_an_r_package_brings_the_libraries_and_data_that_it_needs(box):
    code = "point <- sf::st_sfc(sf::st_point(c(1, 0)), crs = 4326); cat(round(sf::st_coordinates(sf::st_transform(point, 3857))))"
    assert box.run(code, language="r", r_packages=["sf"]).output == "111319 0"
    assert "WGS84" in box.run("projinfo EPSG:4326", language="bash", r_packages=["sf"]).stdout
