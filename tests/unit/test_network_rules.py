"""The address rules, as pure functions. Nothing here is dialled."""

import pytest

from kernelexec.sandbox.network.proxy import parse_request
from kernelexec.sandbox.network.rules import Rules

INTERNET = Rules(internet=True, hosts=())
NAMED = Rules(internet=False, hosts=("db.internal", "*.example.com", "api.test:8080"))
CLOSED = """
    127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192
    224.0.0.1 255.255.255.255 198.18.0.1 :: ::1 fe80::1 fc00::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:127.0.0.1
    ::ffff:169.254.169.254 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1
"""


@pytest.mark.parametrize("address", CLOSED.split())
def test_the_internet_does_not_include_private_or_special_addresses(address):
    assert INTERNET.refuses_address("any.name", 443, address, is_own=False)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:4700::1", "64:ff9b::5db8:d822"])
def test_a_public_address_is_open_unless_it_is_the_hosts_own(address):
    assert not INTERNET.refuses_address("any.name", 443, address, is_own=False)
    assert INTERNET.refuses_address("any.name", 443, address, is_own=True)


def test_the_internet_is_web_ports_only():
    assert (INTERNET.refuses_name("a.test", 443), INTERNET.refuses_name("a.test", 25)) == (
        None,
        "port 25 is not a web port",
    )


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("db.internal", 5000, True),
        ("a.b.example.com", 443, True),
        ("example.com", 443, False),
        ("badexample.com", 443, False),
        ("db.internal.evil.test", 80, False),
        ("api.test", 8080, True),
        ("api.test", 80, False),
    ],
)
def test_only_named_hosts_are_looked_up(host, port, allowed):
    assert (NAMED.refuses_name(host, port) is None) == allowed


def test_a_named_host_may_be_private_but_not_metadata():
    assert not NAMED.refuses_address("db.internal", 80, "10.0.0.5", is_own=False)
    assert NAMED.refuses_address("x.example.com", 80, "169.254.169.254", is_own=False)


def test_the_host_header_is_the_host_that_was_checked():
    head = b"GET http://u@A.test:81/p?q HTTP/1.1\r\nHOST: other\r\nProxy-Connection: x\r\nAccept: */*\r\n\r\n"
    assert parse_request(head) == (
        "a.test",
        81,
        b"GET /p?q HTTP/1.1\r\nHost: A.test:81\r\nConnection: close\r\nAccept: */*\r\n\r\n",
    )
