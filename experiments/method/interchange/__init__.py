"""Hold a model's response to swaps against a program's, for any kind of program."""
