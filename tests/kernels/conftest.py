import pytest

from streamload.kernels import extension
from tests.support import needs_kernel


@pytest.fixture(params=[pytest.param("native", marks=needs_kernel), "numpy"])
def kernel(request, monkeypatch):
    """Runs a test on the extension, and again as in an installation without a compiler."""
    if request.param == "numpy":
        monkeypatch.setattr(extension, "native", None)
        monkeypatch.setattr(extension, "warn_once_if_missing", lambda: None)
    return request.param
