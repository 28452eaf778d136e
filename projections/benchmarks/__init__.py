"""What a benchmark's logs say: of one trial, and of the arms beside each other."""
