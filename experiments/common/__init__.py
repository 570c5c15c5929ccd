"""What every study uses: run folders, the console, verdicts, figures and the report."""
