"""RASP-L programs, and decoders trained on the tasks that they solve.

The language is in `jax_rasp.rasp`. Shapes are named as follows: `batch` counts sequences, `seq`
positions, `query` and `key` the two position axes of a selection, `width` the residual stream.
"""
