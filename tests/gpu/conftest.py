import pytest

from jaxperturb.runtime import compilation, devices, memory


@pytest.fixture
def small_card(monkeypatch):
    """A single card with chunks of 16, 2 and 1 images, whose memory is not yet known."""
    monkeypatch.setattr(devices, "_MAX_GPU_CHUNK", 16)
    monkeypatch.setattr(devices, "devices_beside", lambda device: [device])
    monkeypatch.setattr(memory, "_corrected", {})


@pytest.fixture
def lowered(monkeypatch):
    """By each program's name, the text that the compiler was given."""
    texts, lower_for = {}, compilation.lower_for

    def recording(device, function, *args, **static):
        program = lower_for(device, function, *args, **static)
        texts[function.__name__] = program.as_text()
        return program

    monkeypatch.setattr(compilation, "lower_for", recording)
    return texts
