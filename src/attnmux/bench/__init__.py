"""Measuring speed: `benchmark` is behind `attnmux bench`, and `tune` behind `attnmux tune`. `autotune` is
what a first `build` does on an unmeasured CPU. All three use `timer`.

The words of a benchmark are these:

- A workload is one layer's spec with the lengths of one batch.
- A candidate is something to time: one of attnmux's backends, or a baseline, which is another project's
  kernel. It may have several variants, such as two block sizes, of which the fastest counts.
- A benchmark case is a workload with its candidates.
- The roofline is the least time in which the machine could do a workload's arithmetic, or read its memory.

`benchmark` makes the cases, and `runner` starts a child process for them. There `worker` compares each
candidate's output with the `reference_output`, and times it beside the `roofline`. The result is a `report`,
which `chart` can draw.
"""
