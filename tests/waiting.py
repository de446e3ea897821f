import time


def wait_until(condition, patience=120):
    """Waits for something that must come about, however slow the machine is."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
