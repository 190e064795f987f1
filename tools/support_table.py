"""Run this to write the catalog's backends into the docs."""

import re
from pathlib import Path

from attnmux.backends import registry
from attnmux.backends.limits import FEATURES, PHASES, Rule, describe_values, in_words
from attnmux.options import LAYOUTS

PAGE = Path(__file__).parents[1] / "docs/selection.md"
BEEN_THROUGH = {
    "Hardware": ["cpu", "sdpa", "reference"],
    "Triton's interpreter, and its compiler for sm_80, sm_90, sm_100 and gfx942": ["triton"],
    "A stand-in, and its own kernels in Triton's interpreter": ["fla"],
    "A stand-in only": ["fa2", "fa3", "fa4", "flashinfer", "trtllm", "flashmla", "flashqla", "xformers"],
}


def row(entry):
    limits = entry.limits
    missing = [name for name in FEATURES if name not in limits.features]
    others = [f"{phase} only" for phase in limits.phases if set(limits.phases) != set(PHASES)]
    others += [f"heads of up to {limits.max_head_dim}"] if limits.max_head_dim else []
    others += [f"{layout} only" for layout in limits.layouts if set(limits.layouts) != set(LAYOUTS)]
    if limits.page_sizes != type(limits)().page_sizes:
        others.append(f"pages of {describe_values(limits.page_sizes)}")
    devices = limits.devices or ["any"]
    for when, needs in limits.requires:
        if not when and "gpu" in dict(needs):
            devices, needs = dict(needs)["gpu"], tuple(need for need in needs if need[0] != "gpu")
        others += [str(Rule(when, needs))] if needs else []
    return [
        f"`{entry.name}`",
        "; ".join([str(entry.priority), *(f"{x} with {in_words(when)}" for when, x in entry.priorities)]),
        ", ".join(entry.families),
        ", ".join(devices),
        ", ".join(limits.dtypes),
        ", ".join(limits.kv_dtypes),
        ", ".join(limits.features) if len(missing) > 1 else " but ".join(["all", *missing]),
        "; ".join(others),
    ]


def table(headers, rows):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [headers, ["---"] * len(headers), *rows])


def updated():
    headers = ["Name", "Priority", "Families", "Devices", "Dtypes", "`kv_dtype`", "Features", "Limits"]
    entries = [entry for entry in registry.every_entry() if entry.target.startswith("attnmux.")]
    assert {entry.name for entry in entries} == {name for names in BEEN_THROUGH.values() for name in names}
    tested = [[", ".join(f"`{name}`" for name in names), how] for how, names in BEEN_THROUGH.items()]
    tables = f"{table(['Backends', 'Have been through'], tested)}\n{table(headers, map(row, entries))}"
    text, count = re.subn(
        r"(?s)(<!-- From the .*?-->\n).*?(<!-- End)", rf"\1\n{tables}\n\2", PAGE.read_text()
    )
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(updated())
