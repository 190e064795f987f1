"""The reports of `attnmux doctor`, `check` and `explain`, as dicts that can be written as JSON.

A function that takes long has an argument `progress`. It calls that as each step begins, with the step's
title and the number of steps in all.
"""
