"""Measurements kept in a file as they come, so that a long benchmark can be stopped and taken up again."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Results:
    def __init__(self, file: str) -> None:
        self.file = Path(file)

    def of(self, measure: Callable[..., Any], **case: Any) -> Any:
        """`measure(**case)`, unless the file has it. Delete the file to measure again."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("a+") as file:
            file.seek(0)
            for stored in map(json.loads, file):
                if stored["case"] == case:
                    return stored["result"]
            result = measure(**case)
            print(json.dumps({"case": case, "result": result}), file=file)
        return result
