"""What any program needs of the machine: clocks, processes, text and HTTP bodies."""
