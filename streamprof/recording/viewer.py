"""The process that shows a log while `streamprof run --live` writes it."""

import os
import sys

from streamprof.pipeline.follow.log import SLICE_SECONDS, Follower
from streamprof.pipeline.follow.loop import run_tail
from streamprof.pipeline.questions import new_collector
from streamprof.render.text.footer import Footer
from streamprof.render.text.live_view import LiveView
from streamprof.render.text.summary import summary_lines
from streamprof.render.text.terminal import tell

REFRESH_SECONDS = 1.0


class _ParentsLog(Follower):
    """Also ends when the program has died without ending its session."""

    parent = 0

    def poll(self, seconds: float = SLICE_SECONDS) -> bool:
        if os.getppid() != self.parent:
            self.stop()
        return super().poll(seconds)


def show_until_the_end(log: str, parent: int) -> None:
    footer = Footer() if Footer.fits() else None
    view = LiveView(footer, to_stderr=True)
    follower = _ParentsLog(log, new_collector, view.notify)
    follower.parent = parent

    def show() -> None:
        view.update(follower.result())

    def tick() -> None:
        if view.is_screen:
            show()

    try:
        run_tail(follower, show, tick, lambda: None, REFRESH_SECONDS, None)
    finally:
        if footer is not None:
            footer.remove()
    tell(*summary_lines(follower.snapshot(), rows=0))


if __name__ == "__main__":
    show_until_the_end(sys.argv[1], int(sys.argv[2]))
