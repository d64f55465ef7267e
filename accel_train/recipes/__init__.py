"""Ready-made tasks. They use the public API only, as yours would."""
