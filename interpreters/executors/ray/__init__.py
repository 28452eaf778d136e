"""Model calls, Python tools and behaviours on Ray actors. The log keeps its one writer."""
