"""A task's sequences as the engine's examples, for a decoder or a pretrained model."""
