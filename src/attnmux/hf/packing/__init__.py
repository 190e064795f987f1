"""`enable(model, pack=True)`: running a padded batch without computing its padding.

The model's code is not changed, and still sees padded shapes. But the hidden states that enter its first
layer are replaced with a tensor that holds only the real tokens. An operation that is known to treat each
token alone runs on those, and is recorded on a tape. At any other operation the tape is replayed on the
padded batch, and the call goes on as it would have without packing. So no code reads a made-up value of a
padding position. Zeros are filled in only in what the model returns, and in the cache.

To read the code, start at `model.py` and `run.py`, and go on to `tape.py`, `layout.py` and `rules.py`.

`attention.py`, `cache.py` and `experts.py` each add an operation that no torch function describes. Another
is added as they are: pass `tape.apply` the function that does the work on the padded
batch, and a `Rule` that does it on `Packed` values. `projections.py` spares a recurrent layer, which runs
on the padded batch, most of the work for its padding.
"""
