"""The `rasp-` commands."""
