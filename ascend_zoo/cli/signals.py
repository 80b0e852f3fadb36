"""Lets a command stop its child processes and remove its unfinished files, however it is told to end."""

import signal


def interrupt_on_termination() -> None:
    """Make SIGTERM and SIGHUP act like Ctrl-C. One that is ignored, as under nohup, stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
