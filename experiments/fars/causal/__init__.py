"""The analyses that edit the model's activations: patching and ablation."""
