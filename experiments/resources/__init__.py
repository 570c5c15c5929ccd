"""What a study needs of the machine: free memory, and a language model's weights."""
