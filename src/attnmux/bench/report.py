"""The format of a benchmark's report, and what its table and its chart both read from it.

Users keep reports as JSON, so the keys are fixed, and some differ from the code's words: "peers" are the
baselines, a "way" is a variant, and the "limit" is the roofline. Each row of "workloads" has two sections of
results by the candidate's name, BACKENDS and BASELINES.
"""

from typing import Any

FORMAT = 1  # It rises when a key goes or changes its meaning.
BACKENDS, BASELINES = "backends", "peers"
WRONG_OUTPUT = "wrong output"  # A failure starts with this if the candidate ran.


def candidates_in(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Each candidate's section and name, in an order that times do not change: the default backend first."""
    rows = report["workloads"]
    defaults = {row["default_backend"] for row in rows}
    found = {(section, name) for row in rows for section in (BACKENDS, BASELINES) for name in row[section]}
    return sorted(found, key=lambda x: (x[0], x[1] not in defaults, x[1]))


def conditions_of(report: dict[str, Any]) -> str:
    """One line such as "AMD EPYC, 2 threads, bfloat16"."""
    rows, threads = report["workloads"], report["threads"]
    types = [row["dtype"] for row in rows]
    types += [f"{row['kv_dtype']} cache" for row in rows if row["kv_dtype"] != "auto"]
    place = f"{threads} thread{'s' * (threads != 1)}" if report["device"] == "cpu" else report["device"]
    return ", ".join([report["hardware"]["name"], place, *dict.fromkeys(types)])
