"""The check that all ranks are about to do the same thing, so that a call succeeds on all or raises on all.

Each rank notes the settings of its call, such as the spec and the lengths. The ranks exchange a digest of
them, of 16 bytes. Only if the digests differ do they exchange the settings themselves, to say how.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator

import torch

from attnmux.batch import Batch, PerBatch
from attnmux.distributed.transport import RankError, Tag, Transport, name_ranks
from attnmux.errors import describe
from attnmux.specs import Spec

_PROTOCOL = 3  # Raise this with any change to what ranks send, or to which rank stores which token.
Settings = dict[str, object]  # The values are JSON, and the names appear in errors as they are.


@contextlib.contextmanager
def consistency_check(transport: Transport, call: str) -> Iterator[Settings]:
    """Run a block that checks this rank's arguments, and adds to the settings that it is given.

    All ranks raise if the block raises on any of them, or if their settings differ. No message is left under
    way then, so the ranks can go on to another call.
    """
    settings: Settings = {"attnmux's protocol": _PROTOCOL, "the call": call}
    try:
        yield settings
    except Exception as error:
        with contextlib.suppress(RankError):  # This rank's own error says more.
            _gather_if_different(transport, {"error": describe(error)})
        raise
    except BaseException:
        with transport.fatal_on_error():  # An interrupt must not wait for the other ranks.
            raise
    if by_rank := _gather_if_different(transport, settings):
        raise RankError(_describe_difference(by_rank, call))


def from_first_rank(transport: Transport, call: str, value: object) -> object:
    """Rank 0's value, which is JSON. It costs no more than a check where all ranks have the same."""
    common: Settings = {"attnmux's protocol": _PROTOCOL, "the call": call}
    by_rank = _gather_if_different(transport, common | {"the value": value})
    if by_rank is None:
        return value
    if any(not common.items() <= settings.items() for settings in by_rank):
        raise RankError(_describe_difference(by_rank, call))
    return by_rank[0].get("the value")


class BatchChecks:
    """The consistency checks of calls that take a batch, which all spread attentions of a `Ranks` share."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._agreed: PerBatch[torch.device] = PerBatch()

    @contextlib.contextmanager
    def check(self, batch: object, device: torch.device) -> Iterator[Settings]:
        """Run a block as `consistency_check` does, but on NCCL ask the other ranks only once for a batch.

        Asking makes the host wait. In the batch's later calls the others go on to a collective unasked, so an
        error in the block leaves this rank out of step for good: it must never join that one with other data.
        """
        transport = self._transport
        if isinstance(batch, Batch) and self._agreed.get(batch) == device:
            with transport.fatal_on_error():
                yield {}
            return
        with consistency_check(transport, "attention") as settings:
            yield settings
        if isinstance(batch, Batch) and transport.is_asynchronous(device):
            self._agreed.setdefault(batch, device)


def spec_settings(spec: Spec) -> Settings:
    return {"the spec": type(spec).__name__, **vars(spec)}


def abridged(values: object) -> str:
    """The values as text of a bounded length. A digest tells apart those that differ only past the cut."""
    text = str(values)
    return text if len(text) <= 200 else f"{text[:200]}... ({_digest(text.encode()):x})"


def _digest(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())


def _gather_if_different(transport: Transport, settings: Settings) -> list[Settings] | None:
    """The settings of each rank, or None if they are all the same."""
    text = json.dumps(settings).encode()
    with transport.fatal_on_error():
        ours = torch.tensor([len(text), _digest(text)], device="cpu")
        digests = transport.all_gather(Tag.DIGEST, ours).tolist()
        if all(digest == digests[0] for digest in digests):
            return None
        return transport.all_gather_json(text, [size for size, _ in digests])


def _ranks_by_value(by_rank: list[Settings], name: str) -> dict[str, str]:
    """Each value that a setting has, with the ranks that have it, as in {"HND": "ranks 0, 2"}."""
    found: dict[str, list[int]] = {}
    for rank, settings in enumerate(by_rank):
        if name in settings:
            found.setdefault(str(settings[name]), []).append(rank)
    return {value: name_ranks(ranks) for value, ranks in found.items()}


def _describe_difference(by_rank: list[Settings], call: str) -> str:
    if errors := _ranks_by_value(by_rank, "error"):
        return "; ".join(f"{call} failed on {ranks}: {error}" for error, ranks in errors.items())
    differences = [
        f"{name} is " + " but ".join(f"{value} on {ranks}" for value, ranks in values.items())
        for name in dict.fromkeys(name for settings in by_rank for name in settings)
        if len(values := _ranks_by_value(by_rank, name)) > 1
    ]
    return f"the ranks disagree: {'; '.join(differences)}"
