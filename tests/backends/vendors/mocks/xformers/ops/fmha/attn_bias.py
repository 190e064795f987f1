import itertools

from mock_support import recorded


class BlockDiagonalMask:
    @classmethod
    @recorded
    def from_seqlens(cls, q_seqlen, kv_seqlen=None, *, device=None):
        assert isinstance(q_seqlen, list) and device is not None, "the default is the current GPU"
        bounds = (itertools.accumulate(lens, initial=0) for lens in (q_seqlen, kv_seqlen or q_seqlen))
        return [list(itertools.starmap(slice, itertools.pairwise(x))) for x in bounds]
