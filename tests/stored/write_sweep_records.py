"""Wrote sweep-records.json: the job, index and scores of sweeps of every kind, whose trials a formula has scored.

It must run on commit 1371b44, so it is kept only to say what the file is.

    PYTHONPATH=CHECKOUT_OF_1371b44 python write_sweep_records.py sweep-records.json
"""

import json
import sys
import tempfile
from pathlib import Path

from rl_cluster.methods.table import METHODS
from tests.sweeps.scored import BASE, open_sweep, play

RANGES = {"space": {"gamma": {"uniform": [0.9, 1]}}, "samples": 3, "seeds": 1}
ODD_KEYS = {
    "env_kwargs": {"label": "${LABEL} $${LABEL}", "map": [{"z": 1, "a": 2.0}]},
    "wrappers": ["a.py:Plain", {"name": "a.py:Scaled", "kwargs": {"by": 2}}],
    "network": {"kind": "lstm", "lstm_size": 4},
    "evaluation": {"every_steps": 1000, "episodes": 5},
    "schedule": "linear",
}
SWEEPS = {
    "grid": {"tune": {"space": {"learning_rate": [0.001, 0.01]}}, "stop": None},
    "random": {"tune": RANGES | {"samples": None}},
    "optuna": {"tune": RANGES | {"search": "optuna"}},
    "asha": {"tune": RANGES | {"scheduler": "asha"}},
    "pbt": {"tune": RANGES | {"scheduler": "pbt", "check_steps": 3000}},
    "methods": {"tune": {"space": {"algorithm": list(METHODS)}, "seeds": 1}, "workers": 1},
    "baselines": {"tune": {"space": {"baseline": ["time", "critic"]}, "seeds": 1}, "algorithm": "reinforce"},
    "switches": {"tune": {"space": {"exploration": ["greedy", "softmax"]}, "seeds": 1}, "algorithm": "q-learning"},
    "odd keys": {"tune": {"space": {"optimizer": ["adam", "sgd"], "stop.steps": [9000]}, "seeds": 1}} | ODD_KEYS,
}

if __name__ == "__main__":
    lines = []
    for name, settings in SWEEPS.items():
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch)
            play(open_sweep(path, workdir=scratch, **settings), lambda values, seed: 1)
            files = {str(file.relative_to(path)): json.loads(file.read_text()) for file in sorted(path.rglob("*.json"))}
            record = {"given": BASE | settings, "job.yaml": (path / "job.yaml").read_text(), "files": files}
        lines.append(f"{json.dumps(name)}: {json.dumps(record)}")
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
