"""From the result of `pm.sample` to labelled arrays, tables and plots."""
