"""A language model under study: loading it, its memory, its answers' tokens, and steering it."""
