import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelexec
from kernelexec.common.names import check_name
from kernelexec.config import Settings, load_settings
from kernelexec.config.variants import Variants
from kernelexec.sandbox import diagnosis
from kernelexec.sandbox.limits import cgroups
from kernelexec.sandbox.protocol import Limits


def test_keywords_win_over_variables_which_win_over_the_file(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    text = '\ufeffTimeout = 10\r\n\r\nmax-attachments = 3\r\nlanguage = "R"\r\ndisk = "5MiB"\r\n[mounts]\r\n"/data" = "data"\r\n'
    (tmp_path / "k.toml").write_bytes(text.encode())
    for name, value in {
        "CONFIG": tmp_path / "k.toml",
        "TIMEOUT": 20,
        "DISK": "6 MiB",
        "PACKAGES": "a\nb>1",
    }.items():
        monkeypatch.setenv(f"KERNELEXEC_{name}", str(value))
    settings = load_settings(timeout=30)
    assert (settings.timeout, settings.disk, settings.max_attachments, settings.language) == (
        30,
        6 * 2**20,
        3,
        "r",
    )
    assert (settings.packages, settings.mounts) == (("a", "b>1"), {"/data": tmp_path / "data"})


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"timeout": 4}, "from 5 to 600 seconds"),
        ({"timeout": 601}, "max_timeout"),
        ({"memroy": 1}, "Did you mean memory"),
        ({"memory": 512}, "64 MiB"),
        ({"runtime": "vm"}, "bubblewrap"),
        ({"mounts": {"/usr/lib": "."}}, "overlaps /usr"),
        ({"mounts": {"data": "."}}, "absolute path"),
        ({"mounts": {"/data": "nowhere"}}, "not a folder"),
        ({"allow_hosts": ["https://a.test/"]}, "example.com"),
        ({"config": "absent.toml"}, "Cannot read absent.toml"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_starts(options, says):
    with pytest.raises(kernelexec.InputError, match=says):
        kernelexec.Interpreter(**options)


def test_the_operator_can_widen_the_timeouts_and_a_call_cannot():
    assert load_settings(max_timeout=7200, timeout=3600).budget(session=False) == 3600
    assert load_settings(max_timeout=30).budget(session=True) == 30
    with pytest.raises(kernelexec.InputError, match="setting of the Interpreter"):
        Settings().replace({"max_timeout": 9999})


@given(st.text(st.sampled_from("a./\0é\ud800 ")))
def test_an_accepted_name_stays_inside_the_workspace(name):
    try:
        checked = check_name(name)
    except kernelexec.InputError:
        return
    assert not {"", ".", ".."} & set(checked.split("/"))
    assert b"\0" not in checked.encode()


def test_saving_never_overwrites_or_follows_a_link(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/d").symlink_to(tmp_path)
    (tmp_path / "out/a.txt").symlink_to(tmp_path / "target")
    paths = [
        kernelexec.Attachment(name, "text/plain", b"x").save(tmp_path / "out") for name in ("a.txt", "a.txt", "d/b")
    ]
    assert [str(path.relative_to(tmp_path)) for path in paths] == ["out/a-2.txt", "out/a-3.txt", "out/d-2/b"]


@pytest.mark.parametrize(
    ("files", "release", "says"),
    [
        ({"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}, "6.8.0", "--install-apparmor"),
        (
            {".dockerenv": "", "proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"},
            "6.8.0",
            "apparmor=kernelexec-container",
        ),
        ({".dockerenv": ""}, "6.8.0", "seccomp=unconfined"),
        ({}, "4.4.0-19041-Microsoft", "WSL2"),
        ({}, "5.4.0", "too old"),
        ({"proc/sys/user/max_user_namespaces": "0\n"}, "6.1.0", "user.max_user_namespaces="),
    ],
)
def test_blocked_namespaces_are_explained(tmp_path, files, release, says):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    reason = diagnosis.blocked_because(tmp_path, release)
    assert says in reason
    assert "apparmor_restrict" not in reason  # Never the switch for the whole system.


def test_cgroup_v2_is_given_every_limit():
    files = {name: value for _, name, value in cgroups.limit_files(Limits.of(Settings(cpus=4096)), v2=True)}
    assert files == {
        "memory.max": str(2**31),
        "memory.swap.max": "0",
        "pids.max": "512",
        "cpu.max": "max 100000",
    }


def test_every_public_name_loads():
    assert all(getattr(kernelexec, name).__name__ == name for name in kernelexec.__all__)
    errors = [getattr(kernelexec, name) for name in kernelexec.__all__ if name.endswith("Error")]
    assert all(issubclass(error, kernelexec.KernelExecError) for error in errors)


def test_remembered_changes_are_never_taken_for_others_and_a_folder_is_checked_each_time(tmp_path):
    variants = Variants(load_settings())
    assert [variants.with_changes({"timeout": value}).timeout for value in (7, 8, 7.0)] == [7, 8, 7]
    assert variants.with_changes({"allow_hosts": ("A.test",)}).allow_hosts == ("a.test",)
    for _ in range(2):
        with pytest.raises(kernelexec.InputError, match="timeout"):
            variants.with_changes({"timeout": 0})
    assert variants.with_changes({"workdir": str(tmp_path)}).workdir == tmp_path
    tmp_path.rmdir()
    with pytest.raises(kernelexec.InputError, match="not a folder"):
        variants.with_changes({"workdir": str(tmp_path)})
