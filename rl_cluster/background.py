"""A call that may block for ever, made where it can be left behind."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any


def in_thread(call: Callable[..., Any], *arguments: Any) -> futures.Future[Any]:
    """An executor's thread would not do, because Python waits for those as it exits."""
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
