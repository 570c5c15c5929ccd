"""`ask`: the study of a variable of the user's own, from a table of labelled texts."""
