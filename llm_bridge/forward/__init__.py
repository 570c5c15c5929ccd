"""Forward passes that read or edit a Hugging Face model's activations."""
