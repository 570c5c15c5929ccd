"""Find and load a Hugging Face model, and turn texts into its tokens."""
