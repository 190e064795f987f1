"""The timer, on a clock that only the calls move."""

import torch

from attnmux.bench import timer
from attnmux.testing.comparing import Mismatch


def test_calls_are_checked_first_and_then_timed_in_alternating_order(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(timer.time, "perf_counter", lambda: clock[0])

    def taking(name, seconds):
        def call():
            order.append(name)
            clock[0] += seconds
            return name

        return call

    def check(result):
        if result == "wrong":
            raise Mismatch("it is wrong")

    calls = {name: taking(name, seconds) for name, seconds in {"a": 1, "wrong": 0.5, "b": 2, "z": 64}.items()}
    results = timer.time_calls(calls | {"raises": lambda: 1 / 0}, torch.device("cpu"), rounds=4, check=check)
    assert " ".join(order) == "a a wrong b b z z z b a a b z b a a b"
    assert [result.seconds for result in results.values()] == [1, None, 2, 64, None]
    assert results["wrong"].failure == "it is wrong" and "ZeroDivisionError" in results["raises"].failure
