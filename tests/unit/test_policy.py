import pytest

import kernelexec
from kernelexec.config import Settings
from kernelexec.server.policy import ForbiddenError, tightened


def test_a_request_may_narrow_a_host_to_one_port_and_not_widen_it():
    assert tightened(Settings(allow_hosts=["a.test"]), {"allow_hosts": ["a.test:9"]})["allow_hosts"] == ("a.test:9",)
    with pytest.raises(ForbiddenError):
        tightened(Settings(allow_hosts=["a.test:9"]), {"allow_hosts": ["a.test"]})


def test_an_allowed_package_is_known_by_any_spelling():
    assert tightened(Settings(allow_packages=["typing_extensions"]), {"packages": ["Typing-Extensions"]})[
        "packages"
    ] == ("typing-extensions",)


@pytest.mark.parametrize(
    "url", ["localhost:8000", "http://localhost:abc", "http://me:pw@localhost", "http://localhost/v1/"]
)
def test_a_bad_url_is_refused_before_anything_is_sent(url):
    with pytest.raises(kernelexec.InputError, match="not a URL such as"):
        kernelexec.connect(url, token="t")
