"""What the commands and front ends share."""
