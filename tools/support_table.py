"""Writes the table of the built-in backends and their limits into docs/selection.md."""

import re
from pathlib import Path

from attnmux.backends import registry
from attnmux.backends.limits import FEATURES, PHASES, Entry, Rule, describe_values, in_words
from attnmux.options import LAYOUTS

PAGE = Path(__file__).parents[1] / "docs/selection.md"


def row(entry: Entry) -> list[str]:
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


def updated() -> str:
    """The page's text, with a table that shows the registry as it is now."""
    headers = ["Name", "Priority", "Families", "Devices", "Dtypes", "`kv_dtype`", "Features", "Limits"]
    rows = [row(entry) for entry in registry.every_entry() if entry.target.startswith("attnmux.")]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [headers, ["---"] * len(headers), *rows])
    text, count = re.subn(
        r"(?s)(<!-- From the registry.*?-->\n).*?(<!-- End)", rf"\1\n{table}\n\2", PAGE.read_text()
    )
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(updated())
