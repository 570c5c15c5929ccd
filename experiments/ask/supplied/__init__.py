"""`ask --direction`: someone else's subspace is judged in place of the label's own."""
