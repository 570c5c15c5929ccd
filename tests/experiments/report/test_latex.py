import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from experiments.report.latex import as_latex

ODD = pd.DataFrame({"a_b [95%]": ["[x] & y", r"\input{z} 5% <#$~^"], "m − n ÷ 2": [0.25, np.nan]})


def test_a_users_text_stays_text():
    assert as_latex(ODD).splitlines()[2:6] == [
        r"a\_b [95\%] & m $-$ n ÷ 2 \\",
        r"\midrule",
        r"{}[x] \& y & 0.250 \\",
        r"\textbackslash input\{z\} 5\% \textless{}\#\$\textasciitilde \textasciicircum  & – \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_pdflatex_takes_the_table(tmp_path):
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}%s\end{document}"
    (tmp_path / "a.tex").write_text(document % as_latex(ODD), encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "a.pdf").stat().st_size
