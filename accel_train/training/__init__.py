"""What happens inside one step."""
