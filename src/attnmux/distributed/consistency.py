"""Making sure that all ranks are about to do the same thing."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from attnmux.distributed.transport import Peers, RankError, Tag, checked_size, decoded, encoded, named
from attnmux.errors import describe
from attnmux.specs import Spec

_PROTOCOL = 1  # Of all that ranks send each other, and of how a cache is spread.
Facts = dict[str, Any]


@contextlib.contextmanager
def agreement(peers: Peers, call: str) -> Iterator[Facts]:
    """All ranks leave the block, or all raise: if one's block does, or if the facts that they note differ.

    The ranks stay in step either way. While they agree, each sends 16 bytes.
    """
    facts: Facts = {"attnmux's protocol": _PROTOCOL, "the call": call}
    try:
        yield facts
    except Exception as error:
        with contextlib.suppress(RankError):  # Its own error says more.
            _everyones(peers, {"error": describe(error)})
        raise
    except BaseException:
        with peers.in_step():  # An interrupt must not wait for the others.
            raise
    if everyones := _everyones(peers, facts):
        raise RankError(_difference(everyones, call))


def facts_of(spec: Spec) -> Facts:
    return {"the spec": type(spec).__name__, **vars(spec)}


def abridged(values: object) -> str:
    """Of bounded length, and different for different values."""
    text = str(values)
    return text if len(text) <= 200 else f"{text[:200]}... ({_digest(text.encode()):x})"


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())


def _everyones(peers: Peers, facts: Facts) -> list[Facts] | None:
    """None if they are all the same."""
    text = json.dumps(facts).encode()
    with peers.in_step():
        summaries = peers.gather(Tag.DIGEST, torch.tensor([len(text), _digest(text)], device="cpu")).tolist()
        if all(summary == summaries[0] for summary in summaries):
            return None
        longest = max(checked_size(size, peer) for peer, (size, _) in enumerate(summaries))
        texts = peers.gather(Tag.FACTS, encoded(text.ljust(longest)))
        return [decoded(padded, peer) for peer, padded in enumerate(texts)]


def _ranks_by_value(everyones: list[Facts], name: str) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for rank, facts in enumerate(everyones):
        if name in facts:
            found.setdefault(str(facts[name]), []).append(rank)
    return found


def _difference(everyones: list[Facts], call: str) -> str:
    if errors := _ranks_by_value(everyones, "error"):
        return "; ".join(f"{call} failed on {named(ranks)}: {error}" for error, ranks in errors.items())
    differences = [
        f"{name} is " + " but ".join(f"{value} on {named(ranks)}" for value, ranks in values.items())
        for name in dict.fromkeys(name for facts in everyones for name in facts)
        if len(values := _ranks_by_value(everyones, name)) > 1
    ]
    return f"the ranks disagree: {'; '.join(differences)}"
