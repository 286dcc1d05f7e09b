import signal
import subprocess
import sys

import pytest

from chirpwatch.stream.outputs.interrupts import defer_interrupts


@pytest.fixture(autouse=True)
def default_interrupt_handler():
    """A background job inherits an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("signal_count", [1, 3])
def test_only_first_interrupt_is_deferred(signal_count):
    completed = []

    def write_outputs():
        with defer_interrupts():
            for index in range(signal_count):
                signal.raise_signal(signal.SIGINT)
                completed.append(index)

    with pytest.raises(KeyboardInterrupt):
        write_outputs()
    assert completed == [0]


def test_sigterm_ends_process_after_block():
    code = f"""
import signal
from {defer_interrupts.__module__} import defer_interrupts
with defer_interrupts():
    signal.raise_signal(signal.SIGTERM)
    print("inside", flush=True)
print("after")
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "inside\n"
    assert process.returncode == -signal.SIGTERM
