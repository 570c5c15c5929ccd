"""Pieces for gpu-check, in a module that its worker can import quickly."""

import os
import time


def behave_as_named(folder):
    with (folder.parent / "calls").open("a") as calls:
        print(folder.name, file=calls)
    if folder.name == "broken":
        raise RuntimeError("CUDA error")
    if folder.name == "crashed":
        os._exit(1)
    if folder.name == "long" and len(saved := list(folder.iterdir())) < 2:
        (folder / f"checkpoint-{len(saved)}").touch()
        raise TimeoutError  # as the end of a turn does
    if folder.name == "stuck":
        raise TimeoutError
    return "ran"


def never_end(folder):
    time.sleep(10_000)
