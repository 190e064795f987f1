"""`attnmux bench`. `command` is the way in, and `heat` is what its child process runs."""

FORMAT = 1  # Of the report. It rises when a field goes or changes its meaning.
WRONG = "wrong output"  # How the failure of an entrant that ran begins.
