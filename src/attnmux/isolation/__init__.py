"""Running code that may crash or hang in a child process, and noticing when that code changes.

`process` is the parent's side, and `worker` is the child's. `fingerprint` records which files a child loaded,
so that its result can be reused until one of them changes. `causes` says which failures must not be reused.
"""
