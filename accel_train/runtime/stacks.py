"""Where the threads of this process stand."""

import re
import sys
import sysconfig
import threading
import traceback
from pathlib import Path

PACKAGE = str(Path(__file__).parents[1])
LIBRARIES = (PACKAGE, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
COLLECTIVE = re.compile(r"runtime/collectives\.py|torch/distributed/|parallel/distributed\.py")


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(number, number)}:\n{''.join(traceback.format_stack(frame))}"
        for number, frame in sys._current_frames().items()  # noqa: SLF001 (public despite its name)
    )


def whereabouts(thread_id: int) -> str:
    """In words: the innermost call of the thread, and the innermost one in the user's code or in the loop."""
    frame = sys._current_frames().get(thread_id)  # noqa: SLF001
    if frame is None:
        return "has left the thread that trained"
    stack = traceback.extract_stack(frame)
    own = [call for call in stack if not call.filename.startswith(LIBRARIES) or _is_loop_or_recipe(call.filename)]
    innermost, place = stack[-1], (own or stack)[-1]
    if COLLECTIVE.search(innermost.filename):
        return f"waits for the others, from {_named(place)}"
    if innermost.name == "_engine_run_backward":
        return f"is in the backward pass, or waits there for the others, from {_named(place)}"
    return f"is in {_named(innermost)}" + (f", from {_named(place)}" if place is not innermost else "")


def _is_loop_or_recipe(file: str) -> bool:
    return file.startswith((f"{PACKAGE}/loop.py", f"{PACKAGE}/recipes/"))


def _named(call: traceback.FrameSummary) -> str:
    return f"{call.name} ({Path(call.filename).name}:{call.lineno})"
