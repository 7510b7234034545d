"""What the engine and the checker both stand on. Nothing here knows of privacy."""
