"""Trace tensor graphs into arithmetic on single numbers, and lay that out as a `Tape`."""
