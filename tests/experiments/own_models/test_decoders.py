"""`ask`, `steer` and `compare` on one of our own decoders, from its run folder."""

import itertools
import shutil

import pandas as pd

import subspan
from tests.command_line import subspan as command
from tests.command_line import succeed

SIZES = ["--set=vocab_size=12", "--set=train_length=10", "--set=test_length=10"]


def test_a_compiled_decoder_is_asked_steered_and_compared(tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(tmp_path)
    succeed("rasp-compile", "count", *SIZES, "--out=count")
    names = pd.DataFrame({"id": [2, 3], "token": ["two", "has a space"]})
    names.to_csv("count/tables/tokens.csv", index=False)
    rows = [
        {"text": f"BOS {start} {end} EOS BOS", "label": start, "answer": start}
        for start, end in itertools.product(range(3), range(10))
        if start <= end
    ]
    pd.DataFrame(rows).to_csv("starts.csv", index=False)
    options = ["--model=count", "--preset=smoke", "--parts=block,mlp"]
    succeed("ask", "starts.csv", *options, "--out=one")
    result = subspan.load("one")
    assert result.tables["behaviour"]["top_1"].tolist() == [1]
    last = int(result.sites["layer"].max())

    decoder, start = subspan.load("count").decoder(), result.subspace(layer=last)
    with start.steer(decoder, "2", strength=0):
        assert decoder.spell(decoder.generate("1 2")) == "BOS 1 two EOS BOS 1 two EOS"
    with start.steer(decoder, "2", strength=4):
        assert decoder.generate("1 3")[5] == 2
    assert decoder.generate("1 3")[5] == 1

    shutil.copytree("one", "two")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    push = ["--toward=2", f"--layer={last}", "--strength=4", "--max-new-tokens=4"]
    succeed("steer", "../one", *push, "--prompt=BOS 1 two EOS BOS")
    written = subspan.load("../one").tables["generations"].set_index(["direction", "strength"])
    assert written["text"]["subspace", 0].split() == ["1", "two", "EOS"]
    assert written["text"]["subspace", 4].split()[0] == "two"
    succeed("compare", "../one", "../two", "--out=both")
    assert "swap" in set(subspan.load("both").tables["comparison"]["measure"])

    monkeypatch.chdir(tmp_path)
    pd.DataFrame([rows[0] | {"text": "BOS 1 10"}, *rows[1:]]).to_csv("bad.csv", index=False)
    assert "row 2 has the word '10'" in command("ask", "bad.csv", "--model=count").err
    assert "holds no trained decoder" in command("ask", "starts.csv", "--model=one").err
