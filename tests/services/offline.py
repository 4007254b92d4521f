"""A fixture that fails a test if Python connects to, or looks up, anything but loopback."""

import sys

import pytest

_watching = []


def _refuse(event, arguments):
    if _watching and event in (
        "socket.connect",
        "socket.sendto",
        "socket.getaddrinfo",
        "socket.gethostbyname",
    ):
        address = arguments[0] if event.startswith("socket.get") else arguments[1]
        if (address[0] if isinstance(address, tuple) else address) != "127.0.0.1":
            _watching[0].append(address)
            raise OSError(f"a test tried to reach {address}")


sys.addaudithook(_refuse)


@pytest.fixture(autouse=True)
def offline():
    _watching.append([])
    yield
    assert _watching.pop() == []
