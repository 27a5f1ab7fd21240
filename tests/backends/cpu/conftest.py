import pytest

from tandem.backends.cpu.device import INSTRUCTION_SET_VARIABLE, native


@pytest.fixture(params=native.instruction_sets())
def instruction_set(request, monkeypatch):
    """Each one that this processor runs."""
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, request.param)
    return request.param


@pytest.fixture
def cpu(instruction_set):
    return native.Device(instruction_set, 2)
