"""Reaching a model on the Hub: by a pasted address, with a token, and through a proxy."""

import os
import select
import socket
import socketserver
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

import mlxmoe
from mlxmoe.hub.reference import Reference
from tests.support.hub import REPO
from tests.support.running import refuses

PAGE = "https://huggingface.co/a/b"


@pytest.mark.parametrize(
    ("address", "same_as"),
    [
        ("a/b/", "a/b"),
        (f"{PAGE}/", "a/b"),
        (f"{PAGE}?library=mlx#usage", "a/b"),
        (f"{PAGE}/tree/main", "a/b"),
        ("http://hf.co/a/b/tree/4.0bpw/", "a/b@4.0bpw"),
        (f"{PAGE}/tree/refs%2Fpr%2F3", "a/b@refs/pr/3"),
        (f"{PAGE}/tree/main/UD-Q8_0", "a/b:UD-Q8_0"),
        (f"{PAGE}/blob/main/config.json", "a/b"),
        (f"{PAGE}/blob/main/x.gguf", "a/b:x.gguf"),
        ("huggingface.co/a/b/blob/v2/x%20y.gguf", "a/b@v2:x y.gguf"),
        (f"{PAGE}/resolve/main/Q8_0/x.gguf?download=true", "a/b:Q8_0/x.gguf"),
        (f"{PAGE}?show_file_info=Q8_0%2Fx.gguf", "a/b:Q8_0/x.gguf"),
        (f"{PAGE}/x.gguf", "a/b:x.gguf"),
        ("hf://a/b", "a/b"),
        ("hf://a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf://models/a/b@v2/x.gguf", "a/b@v2:x.gguf"),
    ],
)
def test_a_pasted_address(address, same_as):
    assert Reference.parse(address) == Reference.parse(same_as) is not None


@pytest.mark.parametrize(
    "address", ["https://huggingface.co/datasets/a/b", "https://example.com/a/b", f"{PAGE}/tree/..", "https://[", "a/"]
)
def test_an_address_of_no_model(address):
    assert Reference.parse(address) is None


def test_an_address_and_the_id_share_a_download_and_a_copy(hub, home):
    mlxmoe.load(f"{hub.url}/{REPO}/tree/main", bits=4).close()
    hub.stop()
    mlxmoe.load(REPO, bits=4).close()
    assert len(list((home / "models").iterdir())) == 1


@pytest.mark.parametrize("code", ["RepoNotFound", "GatedRepo", ""])
def test_an_expired_token_is_named(hub, monkeypatch, code):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    hub.faults = {"/api/": [(401, {"X_Error_Code": code, "X_Error_Message": 'User Access Token "mac" is expired'})]}
    with refuses('refused your token.*"mac" is expired.*HF_TOKEN'):
        mlxmoe.load(REPO)


class Socks5(socketserver.BaseRequestHandler):
    """RFC 1928 without authentication. Whatever is asked for, it connects to the test's Hub."""

    def handle(self):
        self.request.recv(100)
        self.request.sendall(b"\5\0")
        self.request.recv(300)
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.hub.server_address) as hub:
            other_end = {self.request: hub, hub: self.request}
            while True:
                ready = select.select(list(other_end), [], [])[0][0]
                data = ready.recv(1 << 16)
                if not data:
                    return
                self.server.carried += len(data)
                other_end[ready].sendall(data)


@pytest.fixture
def use_proxy(monkeypatch):
    def use(address):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("ALL_PROXY", address)
        huggingface_hub.close_session()

    yield use
    huggingface_hub.close_session()


def test_a_socks_proxy_carries_the_download(hub, use_proxy):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks5) as proxy:
        proxy.hub = hub
        proxy.carried = 0
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        use_proxy(f"socks5://127.0.0.1:{proxy.server_address[1]}")
        try:
            mlxmoe.load(REPO).close()
        finally:
            huggingface_hub.close_session()
            proxy.shutdown()
    assert proxy.carried > (hub.folder / "model.safetensors").stat().st_size


def test_a_proxy_that_cannot_be_used(hub, use_proxy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        use_proxy(f"socks4://{place}")
        with refuses("proxy settings cannot be used.*socks5://"):
            mlxmoe.load(REPO)
        use_proxy(f"socks5://{place}")
        with refuses("cannot be reached.*your proxy"):
            mlxmoe.load(REPO)
