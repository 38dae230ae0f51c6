import pytest

from streamload.kernels import extension


@pytest.fixture(params=["native", "numpy"])
def kernel(request, monkeypatch):
    """Runs a test on the extension, and again as in an installation without a compiler."""
    if request.param == "numpy":
        monkeypatch.setattr(extension, "native", None)
        monkeypatch.setattr(extension, "warn_once_if_missing", lambda: None)
    return request.param
