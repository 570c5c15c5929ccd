"""`ask` with a program as the hypothesis: each of its variables is probed and swapped."""
