"""The bound itself: each sample runs alone, from the same state, and is clipped."""
