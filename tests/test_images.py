import json
import os
import shutil
import signal
import subprocess

import pytest
from support import CLI, ROOT, cli, engine_is_there, eventually

import kernelexec
from kernelexec.config import load_settings
from kernelexec.images.lock import read_lock
from kernelexec.images.spec import load_spec


@pytest.fixture
def cache(box, tmp_path):
    """An empty cache that has the downloads. Under root, it is in a folder closed to the sandbox's user."""
    (folder := tmp_path / "cache").mkdir()
    if (downloads := load_settings().cache_dir / "conda").exists():
        (folder / "conda").symlink_to(downloads)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["slim", "standard", "full"])
def test_the_shipped_locks_are_current_and_name_no_host(name):
    text = (ROOT / f"sandbox_images/{name}.linux-64.lock").read_text()
    lock = json.loads(text)
    assert (lock["spec"], lock["channel"], "://" in text) == (load_spec(name).digest, "conda-forge", False)
    assert all(package["version"] and package["build"] and len(package["sha256"]) == 64 for package in lock["packages"])


def test_the_standard_image_has_what_it_promises(box):
    modules = "numpy, pandas, scipy, matplotlib, seaborn, sklearn, statsmodels, sympy, PIL, openpyxl, pyarrow, plotly, pypdf, tqdm, requests"
    assert box.run(f"import {modules}").output == ""
    libraries = "c('MASS', 'mgcv', 'ggplot2', 'dplyr', 'tidyr', 'readr', 'data.table', 'jsonlite')"
    assert box.run(f"all(sapply({libraries}, requireNamespace, quietly = TRUE))", language="r").output == "[1] TRUE\n"
    tools = ["awk", "jq", "curl", "sqlite3", "zip", "xz"]
    assert box.run(f"type -P {' '.join(tools)}", language="bash").stdout.split() == [
        f"/usr/bin/{tool}" for tool in tools
    ]
    assert box.run("ls /usr/lib/python3*/__pycache__/abc.*", language="bash").stdout.endswith(".pyc\n")


def test_a_build_survives_being_killed_and_started_twice(cache):
    build = [*CLI, "image", "build", "slim", "--cache-dir", cache]
    with subprocess.Popen(build, stderr=subprocess.DEVNULL, start_new_session=True) as killed:
        assert eventually(lambda: list(cache.glob("images/.*draft/root/usr/bin")), 300)
        os.killpg(killed.pid, signal.SIGKILL)
    assert "No image" in cli("image", "list", "--cache-dir", cache).stdout

    twins = [
        subprocess.Popen(build, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, umask=0o077)
        for _ in range(2)
    ]
    outputs = [twin.communicate() for twin in twins]
    assert [twin.returncode for twin in twins] == [0, 0], outputs
    assert sum("Fetching packages" in stderr for _, stderr in outputs) == 1
    assert "current" in cli("image", "list", "--cache-dir", cache).stdout

    (cache / "conda").unlink() if (cache / "conda").is_symlink() else None
    with kernelexec.Interpreter(image="slim", cache_dir=cache) as slim:
        assert slim.run("import numpy").error.name == "ModuleNotFoundError"
        with pytest.raises(kernelexec.InputError, match="has no R"):
            slim.run("1", language="r")
        assert "slim" not in cli("image", "prune", "--all", "--cache-dir", cache).stdout
        assert slim.run("echo kept", language="bash").stdout == "kept\n"
    assert "slim" not in cli("image", "prune", "--cache-dir", cache).stdout
    assert "Removed slim" in cli("image", "prune", "--all", "--cache-dir", cache).stdout
    assert not list(cache.glob("images/*"))


@pytest.mark.parametrize("runtime", ["bubblewrap", "docker"])
def test_a_users_spec_adds_conda_and_pip_packages(cache, tmp_path, runtime):
    if runtime == "docker" and not engine_is_there("docker"):
        pytest.skip("no docker engine answers here; .ci/run starts one")
    spec = tmp_path / "My Image.toml"
    spec.write_bytes(b'\xef\xbb\xbfExtends = "Slim"\r\n\r\nconda = ["ripgrep"]\r\npip = ["tabulate==0.9.0"]\r\n')
    with kernelexec.Interpreter(image=spec, cache_dir=cache, runtime=runtime) as box:
        assert box.run("import tabulate; print(tabulate.__version__)\n!echo found | rg fo").output == "0.9.0\nfound\n"


def test_the_standard_image_is_a_download_of_at_most_850_mb():
    assert sum(package["size"] for package in read_lock(load_spec("standard"))) <= 850e6


def test_a_build_writes_the_lock(cache, tmp_path):
    (spec := tmp_path / "mine.toml").write_text('extends = "slim"\nconda = ["ripgrep"]')
    assert cli("image", "build", spec, "--cache-dir", cache).returncode == 0
    assert "ripgrep" in {package["name"] for package in read_lock(load_spec(str(spec)))}
    assert "current" in cli("image", "list", "--cache-dir", cache).stdout


def test_locking_keeps_the_bases_versions(tmp_path):
    (spec := tmp_path / "mine.toml").write_text('extends = "slim"\nconda = ["ripgrep"]')
    assert cli("image", "lock", spec).returncode == 0
    versions = [{p["name"]: p["version"] for p in read_lock(load_spec(name)) or ()} for name in (str(spec), "slim")]
    assert "ripgrep" in versions[0]
    assert versions[1].items() <= versions[0].items()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("conda = [", "not valid TOML"),
        ("codna = []", "Did you mean conda"),
        ("version = 2", "version"),
        ('extends = "bad.toml"', "extends itself"),
        ('extends = "slim"\nconda = ["python 2.0"]', "Cannot solve"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(cache, tmp_path, text, says):
    (tmp_path / "bad.toml").write_text(text)
    with (
        kernelexec.Interpreter(image=tmp_path / "bad.toml", cache_dir=cache) as box,
        pytest.raises(kernelexec.KernelExecError, match=says),
    ):
        box.run("1")


def test_a_mirror_is_asked_for_the_locked_files_and_a_wrong_one_is_refused(tmp_path):
    import http.server

    from support import web_server

    asked = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"not the package")

        def log_message(self, *_):
            pass

    with web_server(Mirror) as port:
        done = cli(
            "image",
            "build",
            "slim",
            "--cache-dir",
            tmp_path,
            "--conda-mirror",
            f"http://127.0.0.1:{port}/conda",
        )
    assert (done.returncode, asked[0].startswith("/conda/conda-forge/")) == (125, True)
    assert not list(tmp_path.glob("images/[!.]*"))


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare from util-linux")
def test_a_full_disk_fails_the_build_clearly_and_leaves_no_draft(cache):
    (cache / "images").mkdir()
    script = 'mount -t tmpfs -o size=20m tmpfs "$0/images"; "$@"; echo "code $?"; du -sk "$0/images"'
    command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        script,
        cache,
        *CLI,
        "image",
        "build",
        "slim",
        "--cache-dir",
        cache,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split()[:3], "No space left" in done.stderr) == (["code", "125", "0"], True), done.stderr


def test_a_lock_from_the_first_release_still_pins_its_packages(tmp_path):
    shutil.copytree(ROOT / "tests/stored/image-1", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "mine.linux-64.lock").read_text())["packages"]
    assert read_lock(load_spec(str(tmp_path / "mine.toml"))) == stored
    (tmp_path / "mine.toml").write_text('conda = ["ripgrep", "git"]')
    assert read_lock(load_spec(str(tmp_path / "mine.toml"))) is None
