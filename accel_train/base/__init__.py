"""What every layer may use. Nothing is imported here, since `launcher` must load before torch."""
