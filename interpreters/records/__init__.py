"""What is done with a stored log: verify, regression and fork."""
