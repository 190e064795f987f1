"""Running code that may crash or hang in a child process, and noticing when that code changes."""
