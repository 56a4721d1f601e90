"""A very long `HF_HUB_ETAG_TIMEOUT`, as Hub mirrors ask for."""

import selectors
import socket

from huggingface_hub import constants

from vea_dist import load_model


def test_the_timeout_fits_a_selector(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    load_model("test_resnet", pretrained=False)
    first, second = socket.socketpair()
    with first, second, selectors.DefaultSelector() as selector:
        selector.register(first, selectors.EVENT_WRITE)
        assert selector.select(constants.HF_HUB_ETAG_TIMEOUT)
