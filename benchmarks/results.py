"""Measurements kept in a file as they come, so that a long benchmark can be stopped and taken up again."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.stopwatch import ROOT

SOURCES = ("rl_cluster/**/*.py", "benchmarks/*.py", "jobs/**/*.yaml", "constraints.txt")


class Results:
    def __init__(self, file: str) -> None:
        self.file = Path(file)
        sources = sorted(path for pattern in SOURCES for path in ROOT.glob(pattern))
        self.code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]

    def of(self, measure: Callable[..., Any], **case: Any) -> Any:
        """`measure(**case)`, unless the file has it from the same code, jobs and versions."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("a+") as file:
            file.seek(0)
            for stored in map(json.loads, file):
                if stored["case"] == case and stored["code"] == self.code:
                    return stored["result"]
            result = measure(**case)
            print(json.dumps({"case": case, "code": self.code, "result": result}), file=file)
        return result
