import signal

import pytest

from tests.interop.common import run_python


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_a_signal_never_leaves_the_lock_held(tmp_path):
    """On Python 3.14, about four in ten of these leave a plain `RLock` held."""
    source = """
        import signal
        from actkit.support.lock import LOCK

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 5e-5)
                while True:
                    with LOCK:
                        pass
            except KeyboardInterrupt:
                assert not LOCK._is_owned()
    """
    run_python(tmp_path, source)
