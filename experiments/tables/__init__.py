"""Read, audit and split a user's table of labelled texts."""
