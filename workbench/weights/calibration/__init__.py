"""What flows into each matrix, and how much its outputs matter."""
