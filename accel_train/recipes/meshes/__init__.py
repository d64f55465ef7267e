"""Triangle meshes: reading them, measuring against them, and extracting them from fields."""
