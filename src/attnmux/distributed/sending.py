"""An export on its way from one rank to another. The receiver accepts its description first."""

import torch

from attnmux.distributed.transport import Peers, RankError, Tag
from attnmux.errors import InputError, describe
from attnmux.handoff import Export, schema
from attnmux.handoff.layers import index_of


def _other(peers: Peers, rank: int) -> int:
    if (rank := index_of("rank", rank, peers.size)) == peers.rank:
        raise InputError(f"rank {rank} is this one")
    return rank


def send(peers: Peers, exported: Export, rank: int) -> None:
    rank = _other(peers, rank)
    if not isinstance(exported, Export):
        raise InputError(f"only an attnmux.Export can be sent; got {type(exported).__name__}")
    tensors = [exported._tensors[name].to(peers.wire()) for name in schema.tensor_types(exported._records)]
    peers.send_json(rank, schema.to_metadata(exported._records))
    if error := peers.receive_json(rank).get("error"):
        raise RankError(f"rank {rank} refuses the export: {error}")
    peers.transfer(Tag.EXPORT, {rank: tensors}, {})
    peers.receive_json(rank)  # The receipt.


def receive(peers: Peers, rank: int) -> Export:
    rank = _other(peers, rank)
    metadata, device = peers.receive_json(rank), peers.wire()
    try:
        records = schema.from_metadata(metadata, f"what rank {rank} sends")
        types = schema.tensor_types(records)
        tensors = {
            name: torch.empty(shape, dtype=dtype, device=device) for name, (dtype, shape) in types.items()
        }
    except Exception as error:
        peers.send_json(rank, {"error": describe(error)})
        raise
    peers.send_json(rank, {})
    peers.transfer(Tag.EXPORT, {}, {rank: list(tensors.values())})
    peers.send_json(rank, {})
    return Export(records, tensors)
